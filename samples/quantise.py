"""Quantise a float model to 8 bits, with onnxruntime's quantiser.

python samples/quantise.py model.onnx model.int8.onnx inputs.npy

inputs.npy holds real inputs, stacked along the batch or a new first axis. A hundred are enough.
"""

import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def quantise(source: Path | str, destination: Path | str, feeds: Iterable[dict], **options) -> None:
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8} | options
    with tempfile.TemporaryDirectory() as folder:
        # Pre-processing folds each BatchNormalization, which would otherwise be rounded apart.
        whole, folded = Path(folder) / "whole.onnx", Path(folder) / "folded.onnx"
        onnx.save(onnx.load(source), whole)  # since it would lose track of external data
        quantization.quant_pre_process(whole, folded, skip_symbolic_shape=True)
        quantization.quantize_static(folded, destination, Feeds(feeds), **options)


if __name__ == "__main__":
    source, destination, inputs = sys.argv[1:]
    port = onnxruntime.InferenceSession(source).get_inputs()[0]
    arrays = (np.array(x, ndmin=len(port.shape)) for x in np.load(inputs))
    quantise(source, destination, ({port.name: x} for x in arrays))
