import subprocess
import sys
from unittest.mock import patch

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.graphs import MOBILENET, RESNET, WIDTHS, Graph, assert_close, noise, run_reference

import convopt
from convopt.cli.main import main
from convopt.targets.host.processor import Processor, host_processor

IMAGES = np.random.default_rng(0).standard_normal((3, 3, 96, 96), np.float32)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    convopt.compile(RESNET).bundle(path := tmp_path_factory.mktemp("bundle") / "resnet.bundle")
    return path


def bundled(compiled, folder):
    compiled.bundle(folder / "model.bundle")
    return convopt.load_bundle(folder / "model.bundle")


def mixed_model():
    graph = Graph()
    x = graph.LRN(graph.conv(graph.input(1, 32, "h", "w"), 32, 32), size=3)
    graph.Softmax(graph.conv(x, 32, 32), axis=1)
    return graph.model()


def test_a_process_runs_one_without_onnx_and_without_generating_code(tmp_path):
    (tmp_path / "mixed.onnx").write_bytes((model := mixed_model()).SerializeToString())
    assert CliRunner().invoke(main, ["bundle", str(tmp_path / "mixed.onnx")]).exit_code == 0
    np.savez(tmp_path / "x.npz", **(feed := noise(model, x=(1, 32, 19, 23))))
    script = """
import os, sys, numpy, convopt
os.environ["CONVOPT_CACHE_DIR"] = "cache"
(y,) = convopt.load_bundle("mixed.bundle", threads=2).run(None, dict(numpy.load("x.npz")))
numpy.save("y.npy", y)
sys.exit(" ".join(sys.modules.keys() & {"onnx", "onnx_ir", "sympy", "networkx"}) or 0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close([np.load(tmp_path / "y.npy")], run_reference(model, feed))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("target", WIDTHS[:2], ids=lambda target: f"{target.lanes} lanes")
def test_it_gives_the_bits_of_the_session_that_it_came_from(target, tmp_path):
    compiled = convopt.compile(MOBILENET, target=target)
    ours, theirs = bundled(compiled, tmp_path), compiled.session()
    assert ours.backend.target == target
    for method in ("get_inputs", "get_outputs", "get_modelmeta"):
        assert getattr(ours, method)() == getattr(theirs, method)()
    for images in (IMAGES[:1], IMAGES):
        assert_close(*(each.run(None, {"image": images}) for each in (ours, theirs)), 0)


@pytest.mark.parametrize("name", ["format4_qdq", "format4_qoperator", "format3_float_paired"])
def test_released_files(name, tmp_path, request):
    compiled = convopt.load(request.path.parents[1] / f"graph/released/{name}.onnx")
    feed = noise(compiled.to_onnx())
    assert_close(bundled(compiled, tmp_path).run(None, feed), compiled.session().run(None, feed), 0)


def test_a_shape_that_changes_more_than_sizes(tmp_path):
    """The fused residual is as large as the map at first, and is then broadcast along rows."""
    graph = Graph()
    x = graph.conv(graph.input(1, 8, "h", "w"), 8, 8)
    graph.Add(x, graph.input(1, 8, "rows", "w", name="z"))
    session = bundled(convopt.compile(model := graph.model()), tmp_path)
    (tmp_path / "model.bundle").write_bytes(b"overwritten")
    for rows in (7, 1, 7):
        feed = noise(model, x=(1, 8, 7, 5), z=(1, 8, rows, 5))
        assert_close(session.run(None, feed), run_reference(model, feed))
    with pytest.raises(convopt.ConvoptError, match="cannot run when"):
        session.run(None, noise(model, x=(1, 8, 7, 5), z=(1, 8, 3, 5)))


def test_only_the_first_run_that_needs_the_graph_is_started_twice(tmp_path):
    graph = Graph()
    x = graph.conv(graph.input(1, 8, "h", "w"), 8, 8)
    graph.Add(x, graph.input(1, 8, "rows", "w", name="z"))
    session = bundled(convopt.compile(model := graph.model()), tmp_path)
    feed = noise(model, x=(1, 8, 7, 5), z=(1, 8, 1, 5))
    with patch.object(session.loaded, "run", wraps=session.loaded.run) as started:
        for _ in range(3):
            assert_close(session.run(None, feed), run_reference(model, feed))
    assert started.call_count == 1


def test_fixed_shapes_with_a_scalar_that_is_fed_at_another_rank(tmp_path):
    graph = Graph()
    graph.Mul(graph.conv(graph.input(1, 8, 9, 9), 8, 8), graph.input(name="gain"))
    session = bundled(convopt.compile(model := graph.model()), tmp_path)
    feed = noise(model, gain=(1,))
    assert_close(session.run(None, feed), run_reference(model, feed))


def test_weights_that_changed_places_are_noticed(bundle, tmp_path):
    whole, path = bundle.read_bytes(), tmp_path / "swapped.bundle"
    for place in np.linspace(len(whole) // 2, len(whole) * 3 // 4, 8, dtype=int):
        first, second = whole[place : place + 512], whole[place + 512 : place + 1024]
        assert first != second
        path.write_bytes(whole[:place] + second + first + whole[place + 1024 :])
        with pytest.raises(convopt.ConvoptError, match="is damaged"):
            convopt.load_bundle(path)


def test_any_damage_is_noticed(bundle, tmp_path):
    whole, path = bundle.read_bytes(), tmp_path / "damaged.bundle"
    places = [*range(0, 300, 7), *np.linspace(300, len(whole) - 1, 60, dtype=int)]
    expected = convopt.load_bundle(bundle).run(None, {"image": IMAGES})
    for place in places:
        path.write_bytes(whole[:place])
        with pytest.raises(convopt.ConvoptError, match=r"damaged\.bundle: "):
            convopt.load_bundle(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            session = convopt.load_bundle(path)
        except convopt.ConvoptError:
            continue
        assert not any(whole[place : place + 1])  # Only padding goes unchecked.
        assert_close(session.run(None, {"image": IMAGES}), expected, 0)


def test_another_version_or_cpu_is_named(bundle, monkeypatch):
    here = host_processor()
    older = Processor(here.triple, here.name, frozenset())
    other = Processor("riscv64-unknown-linux-gnu", here.name, here.features)
    for name, value, message in (
        ("convopt.__version__", "9.9", "but this is 9.9"),
        ("convopt.runtime.archive.generator_version", lambda: "", "another build"),
        ("convopt.runtime.archive.host_processor", lambda: other, "but this is riscv64"),
        ("convopt.runtime.bundle.host_processor", lambda: older, "which this one lacks"),
    ):
        with monkeypatch.context() as scope, pytest.raises(convopt.ConvoptError, match=message):
            scope.setattr(name, value)
            convopt.load_bundle(bundle)


def test_only_load_bundle_opens_one(bundle, tmp_path):
    with pytest.raises(convopt.ConvoptError, match="load_bundle opens"):
        convopt.InferenceSession(bundle)
    with pytest.raises(convopt.ConvoptError, match="is not a bundle"):
        convopt.load_bundle(RESNET)
    with pytest.raises(convopt.ConvoptError, match="cannot be read"):
        convopt.load_bundle(tmp_path / "absent")
    with pytest.raises(convopt.ConvoptError, match="make the bundle on such a machine"):
        convopt.compile(RESNET, target="edge-tpu").bundle(tmp_path / "model.bundle")


@pytest.mark.parametrize("options", [[], ["--max-error", "0.1", "--calibration", "x.npy"]])
@pytest.mark.parametrize("output", ["m.onnx", "m.data"])
def test_it_never_replaces_the_model_or_its_weights(output, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(RESNET), "m.onnx", save_as_external_data=True, location="m.data")
    np.save("x.npy", IMAGES)
    before = (tmp_path / output).read_bytes()
    result = CliRunner().invoke(main, ["bundle", "m.onnx", "-o", output, *options])
    assert result.exit_code == 2 and "one of the inputs" in result.output
    assert (tmp_path / output).read_bytes() == before
