"""A symbol tells apart all that could change the code, and nothing else."""

import numpy as np
import pytest

from convopt.algorithms import Convolution, IntegerProperties
from convopt.algorithms.catalogue import plainest
from convopt.codegen.object_cache import symbol_for
from convopt.kernels.encoding import Encoding
from convopt.support.serialisation import NotSerialisable
from convopt.targets import find_target


def symbol(description):
    return symbol_for(description, find_target("x86-64-v3"))


def test_values_that_print_or_compare_alike_have_different_keys():
    long, other = np.zeros((2, 2000), np.float32)
    other[1000] = 1
    descriptions = [long, other, 0.0, -0.0, np.float32([0.1]), np.float64([0.1])]
    assert len(set(map(symbol, descriptions))) == len(descriptions)


def test_a_key_does_not_depend_on_which_objects_are_shared():
    assert symbol((Encoding(),) * 2) == symbol((Encoding(), Encoding()))


@pytest.mark.parametrize("value", [lambda x: x, object()], ids=["closure", "object"])
def test_a_value_with_no_lasting_name_is_refused(value):
    with pytest.raises(NotSerialisable):
        symbol(("recipe", value))


def test_integer_layers_share_code_whatever_the_bound_of_their_sums():
    first, second, signed = (
        symbol(plainest(Convolution(8, 8, integers=IntegerProperties(*own))).for_code())
        for own in [
            (Encoding("uint8"), True, 100, 1.0),
            (Encoding("uint8"), True, 9000, 0.5),
            (Encoding("int8"), True, 100, 1.0),
        ]
    )
    assert first == second != signed
