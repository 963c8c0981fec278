"""The generated forms of routines. Importing a module registers its own."""

from convopt.executors.native.routines import (  # noqa: F401
    attention,
    matrix_product,
    recurrence,
    row_normalisation,
    statistics,
)
