"""Terms of a few corners each: one set of kernels under the losses, the normals and sampling."""
