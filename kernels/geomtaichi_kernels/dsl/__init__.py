"""What all code in kernel scope uses: arithmetic on lanes, and the tasks of a launch."""
