"""Detects hand-designed filters, such as a blur or a Sobel filter, from their weights.

The model around a designed filter may count on what only a plain sum gives: that a count is a
whole number, that a mean of squares is not negative, or that an input with no weight is ignored.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from convopt.algorithms.convolution import Convolution
from convopt.arithmetic.contract import are_all_small_integers, are_small_integers
from convopt.arithmetic.primitives import Array
from convopt.kernels.kernel import Parameters

_SAMPLED_WEIGHTS = 24  # nearly always enough to show that a trained channel is not designed
_DEAD_SHARE_OF_LAYER, _DEAD_SHARE_OF_BIAS = 2.0**-20, 2.0**-12
# With more bits, trained float16 weights could pass for small integers.
_CHANNEL_BITS = 12
# A channel counts as repeating if it has this many copies of each filter, on average.
_LEAST_REPEATS = 8


def design_of(convolution: Convolution, parameters: Parameters) -> str | None:
    """The reason why the layer, or one of its output channels, looks designed; otherwise None."""
    rows = parameters.weights.reshape(len(parameters.bias), -1)
    filters, size = rows.reshape(*parameters.weights.shape[:2], -1), rows.shape[1]
    zeros = (rows == 0).sum(1, np.int32) if not rows.all() else np.zeros(len(rows), np.int32)
    gaps = (np.signbit(rows) & (rows == 0)).sum(1) if convolution.has_gaps else 0
    is_live = zeros < size  # Any algorithm gives a channel of zeros exactly its bias.
    symptoms = {
        "half or more of an output channel's weights are zero": 2 * (zeros - gaps) >= size - gaps,
        "an output channel's weights all have one sign": _by_row(_have_one_sign, rows),
        "an output channel's weights are small integers times a power of two": _by_row(
            partial(are_small_integers, bits=_CHANNEL_BITS), rows
        ),
        "an output channel repeats its filters over the input channels": _repeat_filters(filters),
    }
    for symptom, has_symptom in symptoms.items():
        suspects = has_symptom & is_live
        if suspects.any() and not _are_dead(rows, parameters.bias, suspects).all():
            return symptom
    if are_all_small_integers(rows):
        return "the weights are small integers times a power of two"
    # A masked tap puts a zero in every channel, which is quicker to see than the tap itself.
    may_be_masked = is_live.any() and (zeros > gaps).any() and zeros.all()
    if may_be_masked and not filters.any((0, 1)).all():
        return "a tap is masked out of every filter"
    return None


def _by_row(holds: Callable[[Array], Array], rows: Array) -> Array:
    """Test the start of each row, and test the whole row only where the start passes."""
    results = holds(rows[:, :_SAMPLED_WEIGHTS])
    if results.any():
        results[results] = holds(rows[results])
    return results


def _are_dead(rows: Array, bias: Array, channels: Array) -> Array:
    """Whether each channel's weights are negligible beside the layer's largest and its own bias."""
    peaks, largest = np.abs(rows[channels]).max(1), max(rows.max(), -rows.min())
    is_negligible = peaks < _DEAD_SHARE_OF_LAYER * largest
    return np.asarray(is_negligible & (peaks < _DEAD_SHARE_OF_BIAS * np.abs(bias[channels])))


def _have_one_sign(rows: Array) -> Array:
    return np.asarray((rows >= 0).all(1) | (rows <= 0).all(1))


def _repeat_filters(filters: Array) -> Array:
    """Equal filters on equal inputs round alike, so their errors add up instead of cancelling."""
    outputs, inputs, taps = filters.shape
    if taps == 1:
        return np.zeros(outputs, bool)
    with np.errstate(all="ignore"):
        fingerprints = np.sort(np.abs(filters @ np.sqrt(np.arange(2, 2 + taps, dtype=np.float32))))
    distinct = 1 + (fingerprints[:, 1:] != fingerprints[:, :-1]).sum(1)
    return np.asarray(distinct * _LEAST_REPEATS <= inputs)
