"""Every operation in plain torch: the reference for the kernels, and the path on a GPU."""
