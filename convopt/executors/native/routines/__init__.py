"""The generated code of routines. Importing each module registers its routine."""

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
    running_sum,
    softmax,
    statistics,
    suppression,
)
