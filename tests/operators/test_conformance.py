"""ONNX's own node cases, for every operator that convopt claims, in both executors."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from support.graphs import BACKENDS

import convopt
from convopt.operators import OPERATORS

CLAIMED = sorted(op_type for op_type in OPERATORS if onnx.defs.has(op_type))
# These expect align_corners to use the fractional size in * scale. The specification's text,
# onnxruntime and PyTorch all use the output's whole size, as convopt does.
DISPUTED = (
    "test_resize_downsample_scales_linear_align_corners",
    "test_resize_downsample_scales_cubic_align_corners",
    # It counts what ceil_mode adds as padding. onnxruntime, PyTorch and convopt do not.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # These expect the rounding error of a float32 FFT, 2e-7, where the true value is zero.
    "test_dft_inverse",
    "test_dft_inverse_opset19",
)


# onnxruntime returns float8 as bytes, and sequences as lists. Its transforms are less accurate
# than these cases ask. Its Attention gives masked scores as finite, and rounds float16 otherwise.
UNLIKE_IN_ONNXRUNTIME = (
    "attention_4d_causal_fp16",
    "qk_matmul_bias_3d_mask_causal",
    "qk_matmul_bias_4d_mask_causal",
    "FLOAT8",
    "identity_sequence",
    "identity_opt",
    "if_seq",
    "if_opt",
    "test_dft",
    "test_stft",
)


@cache
def cases_by_operator():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    found = {}
    for case in cases:
        if len(case.model.graph.node) == 1 and case.name not in DISPUTED:
            # A case has the first opset of its operator's definition, which for Not is 1.
            for opset in case.model.opset_import:
                opset.version = opset.version if opset.domain else max(opset.version, 7)
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def variants(case):
    """The model and its feed, with weights as inputs and then as constants."""
    feeds = dict(
        zip(
            (value.name for value in case.model.graph.input),
            map(as_array, case.data_sets[0][0]),
            strict=True,
        )
    )
    yield "inputs", case.model, feeds
    if all(isinstance(value, np.ndarray | np.generic) for value in feeds.values()):
        kept = int(case.model.graph.node[0].op_type not in ("ConstantOfShape", "Range"))
        model = onnx.ModelProto()
        weights = list(feeds)[kept:]
        model.CopyFrom(case.model)
        del model.graph.input[kept:]
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(feeds[name]), name) for name in weights
        )
        if weights:
            yield "constants", model, {name: feeds[name] for name in list(feeds)[:kept]}


def outcome(case, model, feeds):
    """Who ran the case, once its outputs have been checked."""
    compiled = convopt.compile(
        model, {name: np.shape(value) for name, value in feeds.items() if hasattr(value, "shape")}
    )
    engine = (
        "onnxruntime" if any(layer.engine != "convopt" for layer in compiled.layers) else "convopt"
    )
    for backend in BACKENDS if engine == "convopt" else BACKENDS[:1]:
        try:
            outputs = compiled.session(backend).run(None, feeds)
        except convopt.ConvoptError as error:
            if engine == "convopt" or "onnxruntime cannot" not in str(error):
                raise
            assert "Unable to handle object" not in str(error)  # a feed passed on badly
            return "neither"
        if engine == "onnxruntime" and any(word in case.name for word in UNLIKE_IN_ONNXRUNTIME):
            return "unchecked"
        for actual, expected in zip(outputs, map(as_array, case.data_sets[0][1]), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
            np.testing.assert_allclose(
                actual, expected, case.rtol, case.atol, err_msg=f"{case.name} on {backend}"
            )
    return engine


@pytest.mark.thorough
@pytest.mark.parametrize("op_type", CLAIMED)
def test_node_cases(op_type, record_property):
    outcomes = [
        (form, outcome(case, model, feeds))
        for case in cases_by_operator()[op_type]
        for form, model, feeds in variants(case)
    ]
    record_property("outcomes", outcomes)
    assert "convopt" in {engine for _, engine in outcomes}
