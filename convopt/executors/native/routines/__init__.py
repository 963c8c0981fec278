"""The generated forms of routines. Importing a module registers its own."""

from convopt.executors.native.routines import matrix_product, recurrence  # noqa: F401
