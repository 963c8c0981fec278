"""A small typed layer over llvmlite, and the way from its modules to running machine code."""
