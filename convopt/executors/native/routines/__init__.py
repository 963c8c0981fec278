"""The generated forms of routines. Importing a module registers its own."""

from convopt.executors.native.routines import attention, matrix_product, row_normalisation  # noqa: F401
