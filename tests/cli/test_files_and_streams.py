"""Files that are damaged or oddly named, and a stdout that is full or cannot take every letter."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.graphs import Graph, assert_close, noise, run_reference
from support.hosting import full_after, piped

from convopt.cli.main import main
from convopt.errors import ConvoptError, InputError
from convopt.feeds import read_arrays, write_outputs
from convopt.targets import host_target
from convopt.targets.files import as_toml


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = Graph()
    graph.conv(graph.input(1, 4, 5, 5), 4, 4, name="卷积")
    graph.nodes[0].output[0] = "卷积"
    onnx.save(graph.model(), "model.onnx")
    return graph.model()


def convopt(line, exit_code=0, charset="utf-8"):
    result = CliRunner(charset).invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_every_damaged_byte_gives_an_array_or_one_message(name, model):
    np.save("x.npy", noise(model)["x"])
    np.savez_compressed("x.npz", **noise(model))
    data, refused = Path(name).read_bytes(), []
    for place in {*range(128), *range(len(data) - 80, len(data))}:
        for byte in (b"(", b"\xff", b"\x01"):
            Path(name).write_bytes(damaged := data[:place] + byte + data[place + 1 :])
            try:
                assert all(type(each) is np.ndarray for each in read_arrays(Path(name)).values())
            except InputError:
                refused.append(damaged)
    Path(name).write_bytes(refused[len(refused) // 2])
    (line,) = convopt(f"run model.onnx --input {name}", 2).stderr.splitlines()
    assert name in line


def test_an_archive_of_other_files_is_refused():
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("x", "1,2,3")
    assert "not a .npy array" in convopt("run model.onnx --input x.npz", 2).stderr


def test_extensions_in_upper_case(model):
    feeds = noise(model)
    Path("model.onnx").rename("M.CONVOPT.ONNX")
    onnx.save_tensor(onnx.numpy_helper.from_array(feeds["x"]), "X.PB", "protobuf")
    Path("T.TOML").write_text(as_toml(host_target()))
    Path("C.PY").write_text("class Flat:\n name = 'flat'\n def cost(self, *_): return 1.0")
    for name, read in (("Y.NPY", np.load), ("Y.PB", onnx.load_tensor)):
        convopt(f"run M.CONVOPT.ONNX --input X.PB --target T.TOML --cost-model C.PY:Flat -o {name}")
        output = read(name) if name == "Y.NPY" else onnx.numpy_helper.to_array(read(name))
        assert_close([output], run_reference(model, feeds))
    convopt("run M.CONVOPT.ONNX -o Y.NPZ --input X.PB")
    assert "no input '卷积'" in convopt("run M.CONVOPT.ONNX --input Y.NPZ", 2).stderr
    assert "M.convopt.onnx" in convopt("compile M.CONVOPT.ONNX").stdout


def test_an_output_of_another_format_is_refused():
    assert ".npz, .npy or .pb" in convopt("run model.onnx -o y.csv", 2).stderr
    assert not Path("y.csv").exists()


@pytest.mark.parametrize(
    "command",
    [
        "compile",
        "inspect --csv",
        "inspect --layer *",
        "inspect --json --dump-after simplify",
        "verify",
        "run --input x.npz",
        "bench --profile --seconds 0.01",
        "export -o 卷积",
    ],
)
def test_a_name_that_the_console_cannot_encode_is_escaped(command, model):
    np.savez("x.npz", **noise(model))
    assert r"\u5377\u79ef" in convopt(f"{command} model.onnx", charset="cp1252").stdout


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("line", ["--help", "inspect model.onnx --dump-after simplify"])
def test_stdout_on_a_full_disk(line):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            [sys.executable, "-m", "convopt", *line.split()],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert result.stderr == "convopt: cannot write the output: No space left on device\n"
    assert result.returncode == 2


@pytest.mark.parametrize("name", ["y.npy", "y.npz", "y.pb"])
def test_outputs_that_do_not_fit_on_the_disk_leave_the_old_file(name):
    Path(name).write_bytes(b"old")
    with full_after(1000), pytest.raises(ConvoptError, match="File too large"):
        write_outputs(Path(name), {"y": np.ones(500, np.float32)})
    assert Path(name).read_bytes() == b"old"


@pytest.mark.parametrize("name", ["y.npy", "y.npz", "y.pb"])
def test_outputs_go_through_a_pipe(name):
    with piped(Path(name)):
        write_outputs(Path(name), {"y": np.arange(500)})
    (array,) = read_arrays(Path(name)).values()
    np.testing.assert_array_equal(array, np.arange(500))


@pytest.mark.skipif(sys.platform == "win32", reason="closes a descriptor in the child")
def test_a_closed_stderr_is_no_obstacle():
    command = [sys.executable, "-m", "convopt", "targets"]
    assert b"host" in subprocess.check_output(command, preexec_fn=lambda: os.close(2))


def test_a_value_that_nothing_makes_gives_one_message(model):
    model.graph.node[0].input[0] = "absent"
    onnx.save(model, "model.onnx")
    command = [sys.executable, "-m", "convopt", "inspect", "model.onnx"]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert line.endswith("reads 'absent', which nothing makes")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda model: setattr(model.opset_import[0], "domain", "mine"), "to its opset_import"),
        (
            lambda model: model.graph.initializer.add(
                name="unused", data_type=1, dims=[3], raw_data=bytes(4)
            ),
            "its weight 'unused' is damaged",
        ),
    ],
    ids=["no standard opset", "a damaged weight that is not read"],
)
def test_a_file_that_only_onnxruntime_opens_is_said_to_be_one(spoil, cause, model):
    spoil(model)
    onnx.save(model, "odd.onnx")
    (line,) = convopt("compile odd.onnx", 2).stderr.splitlines()
    assert cause in line and "only convopt.InferenceSession can run it" in line
    assert "InferenceSession" not in convopt("verify model.onnx --against odd.onnx", 2).stderr


@pytest.mark.parametrize("command", ["run", "verify", "bench --seconds 0.01"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_model_that_no_guessed_shape_fits_takes_its_inputs(command, layout):
    graph = Graph()
    gain = graph.input(name="gain")
    x = graph.Mul(graph.conv(graph.input(1, 4, "h", "w"), 4, 4), gain)
    graph.MatMul(graph.Flatten(x), graph.normal(4 * 5 * 7, 3))
    onnx.save(graph.model(), "model.onnx")
    np.save("x.npy", graph.normal(*(1, 4, 5, 7) if layout == "nchw" else (1, 5, 7, 4)))
    line = f"{command} model.onnx --fix-input gain=2 --io-layout {layout}"
    assert "--input-shape" in convopt(line, 2).stderr
    convopt(f"{line} --input x.npy")


def test_an_interrupt_is_not_taken_for_a_failed_verification(monkeypatch):
    monkeypatch.setattr("convopt.verify", Mock(side_effect=KeyboardInterrupt))
    convopt("verify model.onnx", 130)
