"""STFT and DFT, against NumPy's FFT in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.graphs import BACKENDS, WIDTHS, Graph, assert_close, check, noise, run_reference

import convopt
from convopt.arithmetic.contract import PIXEL_TOLERANCE


def as_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]


def as_pairs(x):
    return np.stack([x.real, x.imag], -1)


def stft_model(length, step, window, parts=1):
    graph = Graph()
    x = graph.input("batch", "samples", parts)
    graph.STFT(x, step, "" if window is None else window, length, onesided=int(parts == 1))
    return graph.model()


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: target.lanes)
@pytest.mark.parametrize(
    ("length", "step", "has_window", "parts"),
    [
        (20, 5, True, 1),
        (400, 160, True, 1),
        (7, 9, False, 1),
        (1, 1, False, 1),
        (12, 3, True, 2),
        (1024, 100, False, 1),
        (263, 7, True, 1),
        (315, 50, True, 2),
    ],
)
def test_each_frame_errs_only_on_its_own_scale(length, step, has_window, parts, target):
    window = np.hamming(length).astype(np.float32) if has_window else None
    x = Graph().normal(2, length + 61 * step + step // 2, parts)
    x[0, : 10 * step + length], x[0, -step:], x[1, 30 * step] = 0, 1e30, np.nan
    frames = sliding_window_view(as_complex(x), length, 1)[:, ::step] * (
        window if has_window else 1
    )
    expected = as_pairs(np.fft.fft(frames)[..., : length // 2 + 1 if parts == 1 else None])
    scales = np.abs(as_pairs(frames)).sum((2, 3))
    model = stft_model(length, step, window, parts)
    compiled = convopt.compile(model, {"x": x.shape}, target=target, strict=True)
    assert compiled.layers[0].reason == "runs as generated loops"
    sessions = [compiled.session(threads=1), compiled.session(threads=2), compiled.session("numpy")]
    results = [session.run(None, {"x": x})[0] for session in sessions]
    np.testing.assert_equal(*results[:2])
    for y in results:
        np.testing.assert_equal(np.isnan(y).any((2, 3)), np.isnan(scales))
        assert not (np.abs(y - expected).max((2, 3)) > PIXEL_TOLERANCE * scales).any()
        assert parts == 2 or not np.nansum(np.abs(y[:, :, 0, 1]))


def test_a_real_signal_may_lack_its_last_axis():
    graph = Graph()
    graph.STFT(graph.input(2, 50), 5, np.hanning(20).astype(np.float32))
    graph.Mul(graph.nodes[-1].output[0], graph.input(2, 7, 11, 2, name="gain"))
    check(graph.model(), strict=True)


def test_other_lengths_files_and_verification():
    model = stft_model(16, 4, np.hanning(16).astype(np.float32))
    feeds = [{"x": Graph().normal(*shape, 1)} for shape in ((1, 100), (3, 16), (2, 39))]
    compiled = check(model, *feeds, input_shapes={"x": (1, 100, 1)}, strict=True)
    assert convopt.verify(compiled, feeds[0], model).passed
    with pytest.raises(convopt.ConvoptError, match="cannot cut 15 samples"):
        compiled.session().run(None, {"x": Graph().normal(1, 15, 1)})


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize(
    ("parts", "axis", "length", "inverse", "onesided"),
    [
        (1, None, None, 0, 1),
        (2, 1, 4, 1, 0),
        (2, -2, 13, 0, 0),
        (1, 0, 8, 0, 1),
        (1, 2, 5, 1, 0),
        (2, 1, 300, 1, 0),
        (1, 2, 4096, 0, 1),
    ],
)
def test_dft(opset, parts, axis, length, inverse, onesided):
    graph = Graph(opset)
    inputs = [graph.input(*(x := graph.normal(3, 6, 9, parts)).shape), length or ""]
    attributes = {"axis": axis} if opset == 17 and axis is not None else {}
    inputs += [axis] * (opset == 20 and axis is not None)
    graph.DFT(*inputs, inverse=inverse, onesided=onesided, **attributes)
    along = ({17: 1, 20: 2}[opset] if axis is None else axis) % 4
    transform = np.fft.ifft if inverse else np.fft.rfft if onesided else np.fft.fft
    expected = as_pairs(
        transform(as_complex(x).real if parts == 1 else as_complex(x), length, along)
    )
    compiled = convopt.compile(graph.model(), strict=True)
    assert compiled.layers[0].reason == "runs as generated loops"
    for backend in BACKENDS:
        assert_close(compiled.session(backend).run(None, {"x": x}), [expected])


def test_a_phase_keeps_the_sign_that_onnxruntime_gives_the_middle_bin():
    graph = Graph()
    spectra = graph.STFT(graph.input(1, 600, 1), 5, np.hanning(20).astype(np.float32))
    graph.Greater(graph.Gather(graph.Transpose(spectra, perm=[0, 2, 1, 3]), 1, axis=3), 0.0)
    model = graph.model()
    (expected,) = run_reference(model, feed := noise(model))
    assert expected[0, -1].any()  # Its true imaginary part is zero.
    np.testing.assert_array_equal(convopt.InferenceSession(model).run(None, feed)[0], expected)
    assert not convopt.compile(model, strict=True).session().run(None, feed)[0][0, -1].any()
