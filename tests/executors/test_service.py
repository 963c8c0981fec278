"""Living in a long-running process, and among others."""

import gc
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.graphs import MOBILENET, Graph, assert_close, noise, run_reference

import convopt

FEED = {"image": np.random.default_rng(0).standard_normal((1, 3, 96, 96), np.float32)}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's size from /proc")


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_compiled_models_and_sessions_pickle(backend):
    compiled = convopt.compile(MOBILENET, algorithm="im2col")
    assert pickle.loads(pickle.dumps(compiled)).layers == compiled.layers
    session = convopt.InferenceSession(MOBILENET, backend=backend, threads=1)
    copy = pickle.loads(pickle.dumps(session))
    assert copy.backend == session.backend
    np.testing.assert_array_equal(copy.run(None, FEED), session.run(None, FEED))


def megabytes_grown():
    graph = Graph()
    graph.Softmax(graph.conv(graph.input(1, 3, 4, "w"), 3, 16))
    model = graph.model()
    compiled = convopt.compile(model, strict=True)
    session = compiled.session()

    def work(widths, sessions):
        for width in widths:
            feeds = noise(model, x=(1, 3, 4, width))
            for _ in range(10):
                session.run(None, feeds)
        for _ in range(sessions):
            compiled.session().run(None, feeds)
        return resident_megabytes()

    # A short Softmax has code of its own, which is generated once.
    before = work([2, *range(1400, 1000, -1)], sessions=20)
    return work(range(1, 1001), sessions=200) - before


@pytest.mark.thorough
@on_linux
def test_no_growth_over_many_runs_shapes_and_sessions():
    """In a process of its own, since the state of this one's heap depends on earlier tests."""
    script = f"import runpy; print(runpy.run_path({__file__!r})['megabytes_grown']())"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert float(printed) < 3


@pytest.mark.thorough
def test_processes_fill_one_cache_at_once(tmp_path):
    script = f"import convopt; assert convopt.verify({str(MOBILENET)!r}).passed"
    environment = {**os.environ, "CONVOPT_CACHE_DIR": str(tmp_path)}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert not list(tmp_path.rglob("*.part"))


def test_a_thread_that_outlives_the_main_one_can_open_a_large_model(tmp_path):
    graph = Graph()
    graph.conv(graph.conv(graph.input(1, 1200, 2, 2), 1200, 1200, 1), 1200, 1200, 1)
    onnx.save(graph.model(), tmp_path / "large.onnx")
    script = (
        "import convopt, threading; compiled = convopt.compile('large.onnx')\n"
        "def serve(): threading.main_thread().join(); compiled.session(threads=2); print('open')\n"
        "threading.Thread(target=serve).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).strip() == b"open"


def test_layers_that_read_the_same_weights_share_one_packed_copy():
    graph = Graph()
    x, weights = graph.input(64, 256), graph.constant(graph.normal(256, 256, scale=1 / 16))
    for _ in range(3):
        x = graph.foreign(graph.MatMul(graph.Tanh(graph.MatMul(x, weights)), weights))
    graph.Gemm(graph.Gemm(x, weights, transB=1), weights, graph.normal(256))
    model = graph.model()
    session = convopt.compile(model, algorithm="gemm").session()
    places = [
        address
        for part in session.loaded.parts
        for executor in getattr(part, "executors", ())
        for stage, address in executor.packed.weights.items()
        if stage.parameters
    ]
    assert (len(places), len({*places})) == (8, 3)
    assert_close(session.run(None, noise(model)), run_reference(model, noise(model)), 1e-3)


def test_a_run_too_large_for_memory_is_refused():
    graph = Graph()
    graph.conv(graph.input(1, 1, 2, 2), 1, 64, 1, pads=[10**6] * 4)
    with pytest.raises(convopt.ConvoptError, match=r"a run needs \d+ MiB"):
        convopt.InferenceSession(graph.model()).run(None, noise(graph.model()))


@pytest.mark.parametrize("algorithm", ["winograd_f4", "fft"])
def test_tiny_weights_open_in_a_host_that_raises_on_underflow(algorithm):
    graph = Graph()
    weights = graph.normal(16, 16, 3, 3)
    weights[0] = graph.normal(16, 3, 3, scale=1e-40)  # Weight decay leaves such channels.
    graph.Conv(graph.input(1, 16, 12, 12), weights)
    model = graph.model()
    with np.errstate(all="raise"):
        outputs = convopt.InferenceSession(model, algorithm=algorithm).run(None, noise(model))
    assert_close(outputs, run_reference(model, noise(model)))
