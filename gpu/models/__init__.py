"""Models: short descriptions of a forward pass in terms of the kernels' operations. They never branch on data."""
