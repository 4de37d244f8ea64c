"""The functions of pytorch3d's compiled extension, with its names and its order of arguments.

pytorch3d's own autograd Functions call them, so a backward pass is a function here too.
"""
