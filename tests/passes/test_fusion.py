import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import (
    BACKENDS,
    MOBILENET,
    WIDTHS,
    Graph,
    Indifferent,
    assert_close,
    check,
    noise,
    run_reference,
    structure,
)
from support.guards import guarded

import convopt
from convopt.compiler.pipeline import PIPELINE
from convopt.executors.profiling import profile

EPILOGUES = {
    "Relu": lambda g, x: g.Relu(x),
    "Clip": lambda g, x: g.Clip(x, "", 0.5),
    "LeakyRelu": lambda g, x: g.LeakyRelu(x, alpha=0.3),
    "PRelu": lambda g, x: g.PRelu(x, g.normal(20, 1, 1)),
    "HardSigmoid": lambda g, x: g.HardSigmoid(x),
    "HardSwish": lambda g, x: g.HardSwish(x),
    "Sigmoid": lambda g, x: g.Sigmoid(x),
    "Sigmoid+Mul": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "Add+Clip+Mul+Div": lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0),
    "Add+Relu": lambda g, x: g.Relu(g.Add("x", x)),
    "Sub+Relu+BatchNormalization": lambda g, x: g.batch_norm(g.Relu(g.Sub("x", x)), 20),
}


@pytest.mark.parametrize(
    ("algorithm", "group"), [("direct", 1), ("winograd_f4", 1), ("depthwise", 20)]
)
@pytest.mark.parametrize("fused", EPILOGUES)
def test_epilogues(fused, algorithm, group):
    graph = Graph()
    EPILOGUES[fused](graph, graph.conv(graph.input(2, 20, 5, 20), 20, 20, group=group))
    model = graph.model()
    compiled = check(model, algorithm=algorithm)
    assert structure(compiled) == [f"Conv+{fused}"]
    native, bit_true = (
        compiled.session(name).run(None, noise(model)) for name in ("native", "bit-true")
    )
    assert native[0].tobytes() == bit_true[0].tobytes()


def test_clip_with_attributes_and_with_computed_bounds():
    old, new = Graph(opset=9), Graph()
    old.Clip(old.conv(old.input(1, 4, 4, 4), 4, 4), max=0.25)
    new.Clip(new.conv(new.input(1, 4, 4, 4), 4, 4), new.Neg(new.Abs(new.input(name="low"))))
    for graph in (old, new):
        assert structure(check(graph.model()))[-1] == "Conv+Clip"


def test_a_residual_that_broadcasts_only_at_another_shape():
    graph = Graph()
    graph.Relu(
        graph.Add(
            graph.conv(graph.input("n", 4, "h", "w"), 4, 4), graph.input("m", 4, "a", "b", name="y")
        )
    )
    model, whole = graph.model(), (2, 4, 4, 4)
    pairs = [
        (whole, whole),
        (whole, (1, 4, 4, 4)),
        (whole, (2, 4, 1, 1)),
        (whole, (2, 4, 1, 4)),
        ((1, 4, 1, 1), whole),
    ]
    compiled = check(
        model, *[noise(model, x=x, y=y) for x, y in pairs], input_shapes={"x": whole, "y": whole}
    )
    assert structure(compiled) == ["Conv+Add+Relu"]


def separable(size, channels=32):
    graph = Graph()
    x = graph.Relu(graph.conv(graph.input(1, 8, size, size), 8, channels, 1))
    middle = graph.Relu(graph.conv(x, channels, channels, group=channels))
    return graph, middle, graph.conv(middle, channels, 8, 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_map_between_fused_layers_is_never_stored_whole(backend):
    model = separable(256, channels=256)[0].model()
    compiled, feeds = convopt.compile(model), noise(model)
    assert structure(compiled) == ["Conv+Relu > Conv+Relu > Conv"]
    session = compiled.session(backend)
    tracemalloc.start()
    outputs = session.run(None, feeds)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 256**3 * 4 / 4
    assert_close(outputs, run_reference(model, feeds))


def test_a_map_that_is_an_output_is_not_fused_away():
    graph, middle, last = separable(12)
    compiled = check(graph.model(middle, last), cost_model=Indifferent())
    assert structure(compiled) == ["Conv+Relu > Conv+Relu", "Conv"]
    assert "output of the model" in compiled.layers[1].notes[0]


LINKS = {
    "pointwise": lambda g, x: g.conv(x, 24, 24, 1),
    "strided pointwise": lambda g, x: g.conv(x, 24, 24, 1, strides=[3, 2]),
    "padded pointwise": lambda g, x: g.conv(x, 24, 24, 1, pads=[3, 0, 4, 1]),
    "dense": lambda g, x: g.conv(x, 24, 24),
    "large": lambda g, x: g.conv(x, 24, 24, 5, strides=[2, 1]),
    "depthwise": lambda g, x: g.conv(x, 24, 24, group=24),
    "strided depthwise": lambda g, x: g.conv(x, 24, 24, 5, 24, strides=[2, 2]),
    "dilated depthwise": lambda g, x: g.conv(x, 24, 24, 3, 24, dilations=[3, 1], pads=[3, 1] * 2),
    "pool": lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 1], pads=[1] * 4),
}


@pytest.mark.thorough
@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(list(LINKS)), min_size=2, max_size=3),
    st.sampled_from(WIDTHS),
    st.booleans(),
)
def test_chains_in_short_strips(links, target, transforms):
    graph = Graph()
    x = graph.input("n", 24, "h", "w")
    for link in links:
        x = graph.LeakyRelu(LINKS[link](graph, x))

    class Preferring:
        name = "preferring"

        def cost(self, candidate, target):
            return float(candidate.algorithm in ("winograd_f4", "decomposed")) != transforms

    model, small_cache = graph.model(), type(target)(**{**vars(target), "l2_bytes": 1 << 15})
    compiled = convopt.compile(model, target=small_cache, cost_model=Preferring())
    with guarded():
        sessions = [
            compiled.session(*choice) for choice in (("numpy", 1), ("native", 1), ("native", 3))
        ]
        for shape in ((1, 24, 1, 1), (2, 24, 14, 9), (1, 24, 53, 21)):
            feeds = noise(model, x=shape)
            outputs = [session.run(None, feeds) for session in sessions]
            for output in outputs:
                assert_close(output, run_reference(model, feeds))
            np.testing.assert_array_equal(outputs[1], outputs[2])


def test_layouts_change_only_where_they_must():
    graph = Graph()
    x = graph.conv(graph.input(1, 4, 4, 4), 4, 4)
    x = graph.conv(graph.Concat(graph.Relu(x), graph.Neg(x), axis=1), 8, 4)
    graph.Abs(graph.Softmax(x, axis=2))
    compiled = check(graph.model())
    assert [layer.layout for layer in compiled.layers] == ["NHWC"] * 5 + ["NCHW"] * 2
    assert [node.op_type for node in compiled.to_onnx(fused=True).graph.node].count(
        "Transpose"
    ) == 2


@pytest.mark.thorough
@pytest.mark.parametrize("name", PIPELINE)
def test_any_pass_can_be_disabled(name):
    check(onnx.load(MOBILENET), disable=[name])


@pytest.mark.parametrize("groups", [2, 3, 4])
def test_concat_and_split_on_channels_copy_nothing(groups):
    graph = Graph()
    left, right = graph.Split(
        graph.conv(graph.input("n", 4, "h", "w"), 4, 29), [5, 24], axis=1, outputs=2
    )
    inner = graph.Concat(
        graph.conv(left, 5, 7), graph.Add(graph.conv(right, 24, 24, group=24), right), axis=1
    )
    joined = graph.Concat(graph.conv(inner, 31, 29, 1), inner, axis=1)
    split = graph.Reshape(joined, [0, groups, 60 // groups, -1])
    graph.conv(graph.Reshape(graph.Transpose(split, perm=[0, 2, 1, 3]), graph.Shape(joined)), 60, 4)
    model = graph.model()
    shapes = [(2, 4, 9, 7), (1, 4, 1, 1), (1, 4, 40, 50)]
    session = check(model, *[noise(model, x=shape) for shape in shapes], strict=True).session()
    steps = profile(lambda: session.run(None, noise(model, x=shapes[0])), 1)
    assert not {"Concat", "Split"} & {step.what for step in steps}


def test_the_concats_of_a_dense_block_copy_nothing():
    graph = Graph()
    maps = [graph.conv(graph.input("n", 3, "h", "w"), 3, 9)]
    for count in range(1, 5):
        joined = graph.Concat(*maps, axis=1) if count > 1 else maps[0]
        maps.append(graph.Relu(graph.conv(joined, 9 * count, 9)))
    graph.Add(maps[0], maps[-1])
    model = graph.model()
    feeds = [noise(model, x=shape) for shape in ((2, 3, 9, 7), (1, 3, 1, 1))]
    session = check(model, *feeds, strict=True).session()
    assert "Concat" not in {step.what for step in profile(lambda: session.run(None, feeds[0]), 1)}


@pytest.mark.parametrize("rows", [(2, 5, 7), (2, 3, 4, 5)])
def test_a_product_over_many_axes_is_a_gemm_with_an_epilogue(rows):
    graph = Graph()
    x = graph.input("n", *rows[1:], 24)
    y = graph.Relu(graph.Add(graph.MatMul(x, graph.normal(24, 24)), graph.normal(24)))
    y = graph.Mul(graph.Add(y, x), graph.normal(*rows[1:], 1))
    z = graph.batch_norm(graph.MatMul(y, graph.normal(24, 9)), rows[1])
    graph.Add(graph.MatMul(z, graph.normal(9, 4)), graph.normal(rows[-1], 4))
    model = graph.model()
    compiled = check(model, noise(model), noise(model, x=(*rows, 24)))
    assert structure(compiled) == [
        "MatMul+Add+Relu+Add+Mul",
        "MatMul",
        "BatchNormalization",
        "MatMul",
        "Add",
    ]
    assert {layer.algorithm for layer in compiled.layers if layer.op == "MatMul"} == {"gemm"}


@pytest.mark.parametrize("target", WIDTHS[:3])
def test_a_product_of_computed_matrices_has_an_epilogue(target):
    """The mask varies along every choice of axes, and at last makes the result larger."""
    graph = Graph()
    product = graph.MatMul(graph.input("b", 3, "m", "k"), graph.input("b", 3, "k", "n", name="y"))
    masked = graph.Add(graph.Mul(product, 0.125), graph.input(*"pqrs", name="z"))
    graph.Mul(masked, graph.Sigmoid(masked))
    model = graph.model()
    shapes = [
        {"x": (2, 3, m, k), "y": (2, 3, k, n), "z": mask}
        for m, k, n, mask in [
            (53, 9, 70, (1, 1, 53, 70)),
            (53, 9, 70, (2, 1, 1, 70)),
            (7, 300, 17, (1, 3, 7, 1)),
            (1, 1, 1, (2, 3, 1, 1)),
            (1, 5, 1, (1, 1, 4, 6)),
        ]
    ]
    feeds = [noise(model, **each) for each in shapes]
    with guarded() as guards:
        feeds = [{name: guards.copy(array) for name, array in feed.items()} for feed in feeds]
        compiled = check(model, *feeds, input_shapes=shapes[0], target=target, strict=True)
    assert structure(compiled) == ["MatMul+Mul+Add+Sigmoid+Mul"]
    session = compiled.session()
    (step,) = profile(lambda: session.run(None, feeds[0]), 1)
    assert step.what == "MatMul+epilogue"
    assert convopt.verify(compiled, feeds[0]).passed


def test_a_computed_product_reads_operands_that_are_turned_or_constant():
    graph = Graph()
    x = graph.input(2, 21, 8)
    scores = graph.MatMul(x, graph.Transpose(x, perm=[0, 2, 1]))
    turned = graph.Transpose(graph.input(21, 21, name="y"))
    graph.Relu(graph.Sub(graph.Add(scores, graph.normal(21)), turned))
    assert "MatMul+Transpose+Add+Sub+Relu" in structure(check(graph.model(), strict=True))


@pytest.mark.parametrize("algorithm", ["winograd_f2", "winograd_f4"])
def test_dilated_tiles_in_a_chain_with_a_residual(algorithm):
    graph = Graph()
    x = graph.input(1, 16, "h", "w")
    y = graph.conv(graph.MaxPool(x, kernel_shape=[1, 1]), 16, 16, dilations=[3, 2], pads=[3, 2] * 2)
    graph.MaxPool(graph.Add(y, x), kernel_shape=[3, 3])
    model = graph.model()
    feeds = [noise(model, x=(1, 16, *size)) for size in ((200, 61), (13, 9))]
    compiled = check(model, *feeds, algorithm=algorithm, cost_model=Indifferent())
    assert structure(compiled) == ["MaxPool > Conv+Add > MaxPool"]
