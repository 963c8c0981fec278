"""Programs that say `import onnxruntime` get convopt without being edited."""

import os
import subprocess
import sys
import venv

import onnx
import onnxruntime
import pytest
from support.graphs import RESNET, Graph, assert_close, noise, run_reference

import convopt

APPLICATION = """
import multiprocessing, subprocess, sys
assert "numpy" not in sys.modules

def engines():
    import numpy
    from onnxruntime import InferenceSession
    session = InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    session.run(None, {"x": numpy.ones((1, 32, 40, 40), "f")})
    return [layer.engine for layer in session.compiled.layers]

if __name__ == "__main__":
    print(sys.argv[1:], engines())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(engines), flush=True)
    script = "import onnxruntime; print(onnxruntime.InferenceSession.__module__[:7])"
    subprocess.run([sys.executable, "-c", script])
    sys.exit(7)
"""


def python(*arguments, folder=None, **variables):
    command, environment = [sys.executable, *arguments], {**os.environ, **variables}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def mixed_model():
    graph = Graph()
    graph.LRN(graph.conv(graph.input(1, 32, 40, 40), 32, 32), size=3)
    return graph.model()


@pytest.mark.thorough
@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]], ids=["script", "module"])
def test_exec_switches_a_program_and_its_children(tmp_path, program):
    (tmp_path / "app.py").write_text(APPLICATION)
    onnx.save(mixed_model(), tmp_path / "model.onnx")
    arguments = ["--help", "-m", "--", "a b"]
    result = python("-m", "convopt", "exec", *program, *arguments, folder=tmp_path)
    engines = ["convopt", "onnxruntime"]
    assert result.stdout.splitlines() == [f"{arguments} {engines}", f"{engines}", "convopt"]
    assert result.returncode == 7


@pytest.mark.skipif(os.name != "posix", reason="The commands are scripts with a #! line.")
@pytest.mark.parametrize("program", [[sys.executable, "app.py"], ["launcher"], ["tool"]])
def test_exec_starts_a_command_of_any_kind(tmp_path, program):
    source = "import onnxruntime; print(onnxruntime.InferenceSession.__module__[:7])"
    (tmp_path / "app.py").write_text(source)
    scripts = {
        "launcher": f"#!/bin/sh\nyes | head -n 0\n'{sys.executable}' app.py",
        "tool": f"#!/another/python\n{source}",
    }
    (commands := tmp_path / "bin").mkdir()
    for name, text in scripts.items():
        (commands / name).write_text(text)
        (commands / name).chmod(0o755)
        (tmp_path / name).mkdir()  # A project often has a folder with the name of its command.
    path = f"{commands}{os.pathsep}{os.environ['PATH']}"
    result = python("-m", "convopt", "exec", *program, folder=tmp_path, PATH=path)
    assert (result.stdout, result.stderr) == ("convopt\n", "")


def test_exec_keeps_the_search_path_and_another_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("owner = 'the user'")
    (tmp_path / "app.py").write_text(
        "import sitecustomize, sys; print(sitecustomize.owner, sys.path[1:])"
    )
    folders = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    plain, switched = (
        python(*command, "app.py", folder=tmp_path, PYTHONPATH=folders)
        for command in ([], ["-m", "convopt", "exec"])
    )
    assert switched.stdout == plain.stdout != ""
    assert switched.stderr == ""


@pytest.mark.parametrize("has_onnxruntime", [False, True])
def test_a_python_without_convopt_starts_as_usual(tmp_path, has_onnxruntime):
    venv.create(tmp_path / "other")
    other = tmp_path / "other" / ("Scripts" if os.name == "nt" else "bin") / "python"
    if has_onnxruntime:
        (next(tmp_path.rglob("site-packages")) / "onnxruntime.py").touch()
    (tmp_path / "app.py").write_text(
        f"import subprocess; subprocess.run([{str(other)!r}, '-c', 'print(1)'])"
    )
    result = python("-m", "convopt", "exec", "app.py", folder=tmp_path)
    assert result.stdout == "1\n"
    assert ["lacks convopt" in line for line in result.stderr.splitlines()] == [
        True
    ] * has_onnxruntime


def test_run_async_from_a_thread_that_outlives_the_main_one():
    script = f"""
import threading, numpy, convopt
session = convopt.InferenceSession({str(RESNET)!r})
def serve():
    threading.main_thread().join()
    feed = dict(image=numpy.ones((1, 3, 96, 96), "f"))
    session.run_async(None, feed, lambda outputs, *_: print(outputs[0].shape), None)
threading.Thread(target=serve).start()
"""
    result = python("-c", script)
    assert (result.stdout, result.stderr) == ("(1, 10)\n", "")


@pytest.mark.parametrize(
    "script",
    [
        "convopt.install(); convopt.install(); from onnxruntime import InferenceSession",
        "from onnxruntime import InferenceSession; convopt.install(); convopt.install()",
        "convopt.install(); import convopt.drop_in.binding; InferenceSession = Ours",
    ],
)
def test_install_before_or_after_the_import(script):
    check = "import onnxruntime as o; print(o.InferenceSession is InferenceSession is Ours)"
    result = python("-c", f"import convopt; Ours = convopt.InferenceSession; {script}; {check}")
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_install_reaches_bindings_that_are_made_as_optimum_makes_them():
    script = f"""
import sys, numpy, convopt
convopt.install()
from onnxruntime import InferenceSession, IOBinding
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Real
assert "onnx" not in sys.modules
image, logits = numpy.ones((1, 3, 96, 96), "f"), numpy.zeros((2, 1, 10), "f")
for kind, row in zip((InferenceSession, Real), logits):
    binding = IOBinding(session := kind({str(RESNET)!r}))
    binding.bind_input("image", "cpu", 0, numpy.float32, image.shape, image.ctypes.data)
    binding.bind_output("logits", "cpu", 0, numpy.float32, row.shape, row.ctypes.data)
    session.run_with_iobinding(binding)
    print(isinstance(binding, IOBinding), type(binding).__module__.partition(".")[0])
assert logits.any() and numpy.allclose(*logits, atol=1e-4)
"""
    result = python("-c", script)
    assert (result.stdout, result.stderr) == ("True convopt\nTrue onnxruntime\n", "")


@pytest.fixture
def assigned(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", convopt.InferenceSession)


def test_assigning_the_class_leaves_convopt_the_real_one(request):
    model = mixed_model()
    expected = run_reference(model, noise(model))
    request.getfixturevalue("assigned")
    session = onnxruntime.InferenceSession(model.SerializeToString(), onnxruntime.SessionOptions())
    assert [layer.engine for layer in session.compiled.layers] == ["convopt", "onnxruntime"]
    assert_close(session.run(None, noise(model)), expected)
    assert convopt.verify(model).passed


@pytest.fixture
def accelerator(monkeypatch):
    """Of the providers that really start without a GPU, Azure's plays the part."""
    monkeypatch.setattr("convopt.support.providers._NOT_ACCELERATORS", {"CPUExecutionProvider"})
    return "AzureExecutionProvider"


def test_a_session_that_gets_an_accelerator_stays_onnxruntimes(assigned, accelerator, caplog):
    session = onnxruntime.InferenceSession(RESNET, providers=[(accelerator, {})])
    assert session.get_providers() == session._providers == [accelerator, "CPUExecutionProvider"]
    assert type(session.io_binding()) is onnxruntime.IOBinding
    assert isinstance(session, onnxruntime.InferenceSession)
    assert not hasattr(session, "compiled")
    session.set_providers(["CPUExecutionProvider"])
    assert session.compiled.layers
    session.set_providers([accelerator])
    assert session.get_providers()[0] == accelerator
    assert not caplog.records


def test_changing_providers_keeps_the_sessions_keywords(accelerator, monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", convopt.InferenceSession)
    session = onnxruntime.InferenceSession(RESNET, algorithm="direct", threads=1)
    session.set_providers([accelerator])
    session.set_providers(["CPUExecutionProvider"])
    assert {layer.algorithm for layer in session.compiled.layers if layer.op == "Conv"} == {
        "direct"
    }


def test_a_program_that_names_convopt_gets_it(accelerator):
    assert convopt.InferenceSession(RESNET, providers=[accelerator]).compiled.layers


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("is_listed", [False, True])
def test_an_accelerator_that_does_not_start_is_no_obstacle(assigned, monkeypatch, is_listed):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers[not is_listed :])
    assert onnxruntime.InferenceSession(RESNET, providers=providers).compiled.layers
