import json
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from convopt.operators import Fact, Operation
from convopt.program.layout import Layout
from convopt.program.schedule import Tensor
from convopt.support.serialisation import NotSerialisable, deserialise, serialise

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
NESTED = st.recursive(
    LEAVES | st.sampled_from(Layout) | st.builds(Tensor, st.text(), st.sampled_from(Layout)),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
)


def copied(value):
    return deserialise(*serialise(value))


@settings(max_examples=100)
@given(NESTED)
def test_values_keep_their_types(value):
    assert repr(copied([value, (1,), (1.0,), (True,)])) == repr([value, (1,), (1.0,), (True,)])


@settings(max_examples=100)
@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays_keep_their_bits(array):
    for view in (array, array.T):
        shape, dtype, value, _ = copied(Fact(view.shape, view.dtype, view))
        assert (shape, dtype) == (value.shape, value.dtype) == (view.shape, view.dtype)
        assert value.tobytes() == view.tobytes()


def test_a_broadcast_array_is_stored_once():
    text, buffers = serialise(np.broadcast_to(np.float32([[1], [2]]), (2, 10**9)))
    assert [len(buffer) for buffer in buffers] == [8]
    assert deserialise(text, buffers)[:, -1].tolist() == [1, 2]


def test_identity_is_kept_where_a_class_goes_by_it():
    first, second = Operation("Relu", 17), Operation("Relu", 17)
    a, b, c = copied([first, second, first])
    assert a is c is not b


@dataclass
class Stranger:
    pass


@pytest.mark.parametrize("value", [Stranger(), lambda: 0, object(), {1}])
def test_other_values_are_refused(value):
    with pytest.raises(NotSerialisable):
        serialise(value)


@pytest.mark.parametrize("kind", ["builtins:print", "convopt.support.files:replacing", "function"])
def test_reading_calls_no_function(kind):
    with pytest.raises(NotSerialisable):
        deserialise(json.dumps([[kind, "text"]]), [])
