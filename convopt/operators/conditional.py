"""If. A schedule holds the steps of one branch, and then passes each of its results on here."""

from convopt.arithmetic.primitives import Array
from convopt.operators.operation import Unsupported, operator


@operator(
    "If", steering=(1,), is_view=True, attributes=("then_branch", "else_branch"), outputs=None
)
def branch_result(result: Array, condition: Array, *, taken: bool, outputs: int = 1) -> Array:
    """Planning fails here if the schedule holds the wrong branch, and the other is then lowered."""
    if bool(condition.item()) != taken:
        raise Unsupported("its other branch is taken")
    return result
