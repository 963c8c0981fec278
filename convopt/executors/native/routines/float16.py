"""Casts between float16 and float32."""

import numpy as np

from convopt.arithmetic.float16 import narrowed, widened
from convopt.arithmetic.primitives import Array
from convopt.executors.native.loop_recorder import LoopRecorder, loop_axes, record_routine
from convopt.operators.float16 import Float16Cast


@record_routine.register(Float16Cast)
def _note(cast: Float16Cast, loops: LoopRecorder, out: Array, x: Array) -> None:
    """Any change of layout is a separate float32 copy, so that the conversion is vectorised."""
    half, wide = (out, x) if out.dtype == np.float16 else (x, out)
    changes_layout = any(axis.strides != (1, 1) for axis in loop_axes(out.shape, out, x)[-1:])
    alike = loops.temporary(half, wide.shape, wide.dtype) if changes_layout else wide
    if half is out:
        loops.copy(alike, x)
        loops.convert(out.view(np.int16), narrowed, alike)
    else:
        loops.convert(alike, widened, x.view(np.int16))
        loops.copy(out, alike)
