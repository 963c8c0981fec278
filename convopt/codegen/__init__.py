"""A small typed layer that writes LLVM IR, and the way from its modules to running machine code."""
