"""The generated forms of routines. Importing a module registers its own."""

from convopt.executors.native.routines import float16, matrix_product  # noqa: F401
