"""Row kernels: the contract, the parts that they share, and those that are not convolutions."""
