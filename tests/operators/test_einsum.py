"""Einsum, against NumPy's own in float64."""

import numpy as np
import pytest
from support.graphs import BACKENDS, Graph, assert_close, noise

import convopt

CASES = {
    "bhqd,bhkd->bhqk": [(2, 3, 5, 7), (2, 3, 19, 7)],
    "bqhd,bkhd->bqhk": [(2, 5, 3, 7), (2, 19, 3, 7)],
    "bqc,bchw->bqhw": [(2, 5, 7), (2, 7, 3, 6)],
    "bmchw,bnmc->bmhwn": [(2, 3, 4, 5, 6), (2, 7, 3, 4)],
    "nctv,vw->nctw": [(2, 3, 4, 5), (5, 6)],
    "ij,jk->ki": [(3, 300), (300, 5)],
    "aijb,jic->cab": [(2, 3, 4, 5), (4, 3, 6)],
    "i,j->ij": [(3,), (20,)],
    "ij,ij": [(3, 4), (3, 4)],
    "ij,j": [(3, 4), (4,)],
    "ij,kl->il": [(3, 4), (5, 6)],
    "ij,jk,kl->li": [(3, 4), (4, 5), (5, 6)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "ij,jk->ik": [(3, 1), (4, 5)],
    "ab, bc -> ac": [(3, 0), (0, 5)],
    "bA": [(3, 4)],
    "iij->j": [(4, 4, 3)],
    "i...i->...i": [(4, 2, 4)],
    ",i": [(), (3,)],
    "i,i->i": [(1,), (1,)],
}


def model_of(equation, shapes):
    graph = Graph()
    inputs = [graph.input(*shape, name=f"x{index}") for index, shape in enumerate(shapes)]
    graph.Einsum(*inputs, equation=equation)
    return graph.model()


@pytest.mark.parametrize("equation", CASES)
def test_it_runs_as_generated_loops(equation):
    model = model_of(equation, CASES[equation])
    feeds = noise(model, **{f"x{index}": shape for index, shape in enumerate(CASES[equation])})
    expected = np.asarray(np.einsum(equation, *(x.astype(np.float64) for x in feeds.values())))
    compiled = convopt.compile(model, {name: x.shape for name, x in feeds.items()}, strict=True)
    assert "NumPy" not in compiled.layers[0].reason
    for backend in BACKENDS:
        assert_close(compiled.session(backend).run(None, feeds), [expected])


@pytest.mark.parametrize("equation", ["ij,jk", "ii,ij", "ij,ij->ii", "ij,ij->k", "i,ij", "ij"])
def test_an_equation_that_does_not_fit_is_an_error(equation):
    model = model_of("ij,ij", [(2, 3), (2, 3)])
    model.graph.node[0].attribute[0].s = equation.encode()
    with pytest.raises(convopt.ConvoptError):
        convopt.compile(model, strict=True)
