from onnx import TensorProto
from support.graphs import Graph, check, structure


def test_a_cast_to_the_same_type_is_dropped_and_no_other_is():
    graph = Graph()
    x = graph.Relu(graph.Cast(graph.conv(graph.input(1, 4, 6, 6), 4, 4), to=TensorProto.FLOAT))
    graph.Cast(graph.Cast(x, to=TensorProto.INT32), to=TensorProto.FLOAT)
    assert structure(check(graph.model(), strict=True)) == ["Conv+Relu", "Cast", "Cast"]
