"""From a checkpoint's files to the matrices that the kernels read."""
