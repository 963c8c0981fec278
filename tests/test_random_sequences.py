import os

import numpy as np
import pytest
from support.graphs import check
from support.random_sequences import RandomSequences

import convopt

FIRST = int(os.environ.get("CONVOPT_TEST_FIRST_GRAPH", "0"))
COUNT = int(os.environ.get("CONVOPT_TEST_GRAPHS", "12"))

pytestmark = pytest.mark.filterwarnings("error")  # Falling back on onnxruntime warns.


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_the_file_and_both_executors_agree_with_onnxruntime(seed, monkeypatch):
    monkeypatch.setattr("convopt.compiler.pipeline.slower_than_onnxruntime", lambda *_: {})
    drawn = RandomSequences(seed)
    feeds = list(drawn.feeds())
    compiled = check(drawn.model, *feeds, tolerance=1e-4, input_shapes={"x": feeds[0]["x"].shape})
    assert convopt.verify(compiled, feeds[seed % 2], drawn.model).passed


@pytest.mark.parametrize("seed", [159, 347, 427])
def test_float16_is_widened_within_branches(seed):
    drawn = RandomSequences(seed, np.float16)
    feeds = list(drawn.feeds())
    shapes = {"x": feeds[0]["x"].shape}
    compiled = check(drawn.model, *feeds, tolerance=1e-2, input_shapes=shapes, strict=True)
    assert convopt.verify(compiled, feeds[0], drawn.model).passed
