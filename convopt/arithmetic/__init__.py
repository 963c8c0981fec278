"""Arithmetic written once, to run on NumPy arrays or on the code generator's vectors."""
