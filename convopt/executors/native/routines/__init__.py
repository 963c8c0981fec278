"""The generated forms of routines. Importing a module registers its own."""

from convopt.executors.native.routines import (  # noqa: F401
    attention,
    divisors,
    float16,
    grid_sample,
    indexing,
    matrix_product,
    ranking,
    recurrence,
    row_normalisation,
    row_softmax,
    running_sum,
    statistics,
    suppression,
)
