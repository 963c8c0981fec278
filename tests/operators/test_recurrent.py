"""LSTM and GRU, against onnxruntime."""

import numpy as np
import pytest
from support.graphs import ALL_BACKENDS, WIDTHS, Graph, assert_close, check, noise, run_reference

import convopt


def layer(op_type, units, *, inputs=5, given="", wanted=(0, 1, 2), **attributes):
    """`given` has a letter for each optional input: bias, lengths, h, c and peepholes."""
    graph, gates = Graph(), 4 if op_type == "LSTM" else 3
    sides = 1 + (attributes.get("direction") == "bidirectional")
    state = ("batch", sides, units) if attributes.get("layout") else (sides, "batch", units)
    x = graph.input(*(("batch", "time") if attributes.get("layout") else ("time", "batch")), inputs)
    weights = [graph.normal(sides, gates * units, n, scale=n**-0.5) for n in (inputs, units)]
    optional = [
        graph.normal(sides, 2 * gates * units) if "b" in given else "",
        graph.input("batch", name="lengths", dtype=np.int32) if "l" in given else "",
        graph.input(*state, name="h") if "h" in given else "",
        graph.input(*state, name="c") if "c" in given and gates == 4 else "",
        graph.normal(sides, 3 * units) if "p" in given else "",
    ][: 5 if gates == 4 else 3]
    getattr(graph, op_type)(
        x, *weights, *optional, hidden_size=units, outputs=gates - 1, **attributes
    )
    names = graph.nodes[-1].output
    names[:] = [name if index in wanted else "" for index, name in enumerate(names)]
    return graph.model(*filter(None, names))


def feed_for(model, times, batch):
    sizes = {"time": times, "batch": batch}
    shapes = {
        value.name: [dim.dim_value or sizes[dim.dim_param] for dim in tensor.shape.dim]
        for value in model.graph.input
        for tensor in [value.type.tensor_type]
    }
    feed = noise(model, **shapes)
    if "lengths" in feed:
        feed["lengths"] = (times - np.arange(batch, dtype=np.int32)) % (times + 1)
    return feed


def shapes_of(feed):
    return {name: array.shape for name, array in feed.items()}


CASES = [
    layer("LSTM", 16),
    layer("LSTM", 21, given="blhcp", direction="bidirectional", clip=1.5),
    layer("LSTM", 1, given="bc", direction="reverse", wanted=[2]),
    layer("LSTM", 330, given="h", wanted=[0]),
    layer("GRU", 37, given="blh", direction="bidirectional", clip=1.5),
    layer("GRU", 70, given="blh", direction="reverse", linear_before_reset=1),
    layer("GRU", 3, wanted=[1], linear_before_reset=1, activations=["Sigmoid", "Tanh"]),
]


@pytest.mark.parametrize("model", CASES)
def test_layers_at_several_shapes(model):
    feeds = [feed_for(model, *sizes) for sizes in ((4, 1), (1, 1), (5, 9), (2, 53))]
    compiled = check(model, *feeds, input_shapes=shapes_of(feeds[0]), strict=True)
    assert [layer.reason for layer in compiled.layers] == ["runs as generated loops"]
    assert convopt.verify(compiled, feeds[2], model).passed


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: target.lanes)
@pytest.mark.parametrize("model", [CASES[1], CASES[4], CASES[5]])
def test_bits_depend_on_neither_threads_nor_the_batch(model, target):
    feed = feed_for(model, 30, 11)
    expected = run_reference(model, feed)
    compiled = convopt.compile(model, shapes_of(feed), target=target, strict=True)
    one, two = (compiled.session(threads=threads) for threads in (1, 2))
    assert_close(outputs := one.run(None, feed), expected)
    np.testing.assert_equal(two.run(None, feed), outputs)
    alone = {name: x[3:4] if name == "lengths" else x[:, 3:4] for name, x in feed.items()}
    np.testing.assert_equal(one.run(None, alone), [y[..., 3:4, :] for y in outputs])


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("model", [CASES[1], CASES[4]])
def test_a_nan_reaches_only_what_follows_it_in_its_own_sequence(model, backend):
    feed = feed_for(model, 5, 3)
    expected = run_reference(model, feed)[0]
    feed["x"][2, 0, 1] = np.nan
    feed["x"][4, 1] = np.inf  # It lies past the end of its sequence.
    expected[2:, 0, 0] = expected[:3, 1, 0] = np.nan
    session = convopt.compile(model, shapes_of(feed), strict=True).session(backend)
    assert_close(session.run(None, feed)[:1], [expected])


@pytest.mark.parametrize("backend", ALL_BACKENDS[:2])
def test_lengths_out_of_range_are_refused_and_empty_inputs_run(backend):
    model = CASES[1]
    feed = feed_for(model, 3, 2) | {"lengths": np.int32([3, 0])}
    session = convopt.compile(model, shapes_of(feed), strict=True).session(backend)
    for lengths in ([4, 0], [3, -1], [2**31 - 1, -(2**31)]):
        with pytest.raises(convopt.ConvoptError, match="out of bounds"):
            session.run(None, feed | {"lengths": np.int32(lengths)})
    assert_close(session.run(None, feed), run_reference(model, feed))
    assert session.run(None, feed_for(model, 3, 0))[0].shape == (3, 2, 0, 21)
    empty = feed | {"x": feed["x"][:0], "lengths": np.int32([0, 0])}
    np.testing.assert_equal(session.run(None, empty)[1], feed["h"])


@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
def test_the_batch_may_come_first(op_type):
    """onnxruntime lacks this layout, so it runs the other one on transposed arrays."""
    usual, turned = (
        layer(op_type, 19, given="blhc", direction="bidirectional", layout=each) for each in (0, 1)
    )
    y, *states = run_reference(usual, feed := feed_for(usual, 4, 3))
    feed = {name: x.swapaxes(0, 1) if x.ndim > 1 else x for name, x in feed.items()}
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    compiled = convopt.compile(turned, shapes_of(feed), strict=True)
    for backend in ALL_BACKENDS:
        assert_close(compiled.session(backend).run(None, feed), expected)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [({"input_forget": 1}, "couple"), ({"activations": ["Sigmoid", "Relu", "Tanh"]}, "default")],
)
def test_other_cells_are_handed_over(attributes, reason):
    model = layer("LSTM", 4, **attributes)
    feed = feed_for(model, 3, 2)
    (only,) = check(model, feed, input_shapes=shapes_of(feed)).layers
    assert only.engine == "onnxruntime"
    assert reason in only.reason
