"""The generated forms of routines. Importing a module registers its own."""

from convopt.executors.native.routines import (  # noqa: F401
    grid_sample,
    indexing,
    matrix_product,
    ranking,
    running_sum,
    suppression,
)
