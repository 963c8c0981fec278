import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.graphs import MOBILENET, RESNET, Graph, assert_close, noise, run_reference

from convopt.cli.main import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(MOBILENET, "model.onnx")


def convopt(line, exit_code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_compile_prints_decisions_and_a_summary():
    printed = convopt("compile model.onnx").stdout
    for expected in (
        "block1.depthwise",
        "Conv 3x3/2+BN+Clip",
        "43 in the source",
        "Estimate",
        "model.convopt.onnx",
    ):
        assert expected in printed
    onnx.checker.check_model("model.convopt.onnx", full_check=True)


@pytest.mark.parametrize("command", ["compile", "inspect", "verify"])
def test_tables_fit_a_terminal_and_names_stay_text(command, monkeypatch):
    monkeypatch.setattr("convopt.reports.text.room", lambda: 100)
    monkeypatch.setattr("convopt.reports.overview.room", lambda: 100)
    graph = Graph()
    graph.conv(graph.input(1, 4, 5, 5), 4, 4, name="卷积/" * 60 + "\x1b[2J[red]\n")
    onnx.save(graph.model(), "model.onnx")
    printed = convopt(f"{command} model.onnx").stdout
    assert r"\x1b[2J[red]\n" in printed
    rows = [line for line in printed.splitlines() if line.lstrip().startswith(("step ", "0 "))]
    assert len(rows) == 2
    assert max(len(line) + line.count("卷") + line.count("积") for line in rows) <= 100


def test_inspect_reads_the_decisions_back():
    convopt("compile model.onnx --fused --algorithm stem=direct -o out.onnx")
    layers = json.loads(convopt("inspect out.onnx --json").stdout)["layers"]
    assert (layers[0]["name"], layers[0]["algorithm"], layers[0]["fused"]) == (
        "stem",
        "direct",
        ["BatchNormalization", "Clip"],
    )
    assert "needs a stride of 1" in convopt("inspect out.onnx --layer st*").stdout


@pytest.mark.parametrize("spec", ["x.npy", "image=x.npy", "x.npz", "x.pb"])
def test_run(spec):
    model = onnx.load(MOBILENET)
    feeds = noise(model)
    np.save("x.npy", feeds["image"])
    np.savez("x.npz", **feeds)
    onnx.save_tensor(onnx.numpy_helper.from_array(feeds["image"]), "x.pb")
    convopt(f"run model.onnx --input {spec} -o y.npz")
    assert_close([np.load("y.npz")["logits"]], run_reference(model, feeds))


def test_verify_gates_a_pipeline():
    assert json.loads(convopt("verify model.onnx --json").stdout)["passed"] is True
    shutil.copy(RESNET, "other.onnx")
    assert "FAILED" in convopt("verify model.onnx --against other.onnx", exit_code=1).stdout


def test_a_thread_count_leaves_the_decisions_standing_when_running():
    convopt("compile model.onnx --algorithm stem=fft")
    report = json.loads(convopt("verify model.convopt.onnx --threads 1 --json").stdout)
    assert report["rows"][0]["algorithms"][0] == "fft"


def test_csv_keeps_names_as_text():
    graph = Graph()
    graph.conv(graph.input(1, 4, 5, 5), 4, 4, name='=SUM(1,2)"\n')
    onnx.save(graph.model(), "model.onnx")
    (row,) = csv.DictReader(convopt("inspect model.onnx --csv").stdout.splitlines())
    assert (row["name"], row["output_shape"], row["macs"]) == ("'=SUM(1,2)\"\\n", "1x4x5x5", "3600")
    assert float(row["multiply_pj"]) > 0
    assert list(row)[16] == "error" and list(row)[17].endswith("_pj")  # as in 0.1.0


def test_dump_after_shows_the_graph_between_passes():
    before, after = (
        convopt(f"inspect model.onnx --dump-after {name}").stdout
        for name in ("simplify", "fuse_epilogues")
    )
    assert "= BatchNormalization(" in before
    assert "= BatchNormalization(" not in after
    assert "epilogue_of=stem" in after


def test_constraints_take_units():
    compiled = json.loads(
        convopt("inspect model.onnx --json --sram-limit 8KB --power-budget 9000mW").stdout
    )
    assert compiled["machine"]["scratch_limit"] == 8192
    assert "within 9 W" in compiled["layers"][0]["reason"]
    assert "is not like 8192" in convopt("inspect model.onnx --sram-limit lots", exit_code=2).stderr


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_profile_covers_every_convolution(backend):
    steps = json.loads(
        convopt(f"bench model.onnx --profile --seconds 0.02 --json --backend {backend}").stdout
    )["steps"]
    layers = json.loads(convopt("inspect model.onnx --json").stdout)["layers"]
    assert sum(step["macs"] for step in steps) == sum(layer["macs"] for layer in layers)
    assert sum(step["share"] for step in steps) == pytest.approx(1)
    assert all(step["seconds"] > 0 and step["estimated_seconds"] for step in steps if step["macs"])


def test_calibrate_writes_a_target_that_others_take(monkeypatch):
    monkeypatch.setattr("convopt.tools.rate_fitting.FITTING_LAYERS", [(16, 16, 12, 1, 1, 1)])
    convopt("calibrate -o mine.toml")
    assert "fitted by convopt calibrate" in convopt("targets mine.toml").stdout
    assert "for mine," in convopt("inspect model.onnx --target mine.toml").stdout
    assert "edge-tpu" in convopt("targets").stdout


def test_bench_times_both_sides():
    result = json.loads(convopt("bench model.onnx --seconds 0.02 --json").stdout)
    assert result["speed_up"] == result["onnxruntime"]["median"] / result["convopt"]["median"]
    assert result["error"] < 1e-5


@pytest.mark.parametrize("command", ["compile", "inspect", "verify", "run", "bench"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (MOBILENET.read_bytes()[:5000], "truncated"),
        (b"some notes\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 weights", "PyTorch"),
    ],
    ids=["missing", "empty", "truncated", "text", "lfs", "zip"],
)
def test_a_bad_file_gets_one_message(command, content, cause):
    if content is not None:
        Path("bad.onnx").write_bytes(content)
    result = convopt(f"{command} bad.onnx", exit_code=2)
    (message,) = result.stderr.splitlines()
    assert message.count("bad.onnx") == 1
    assert cause in message
    assert not result.stdout


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("absent.npy", "No such file"),
        ("model.onnx", "not a whole .npy"),
        ("picture=x.npy", "no input 'picture'"),
        ("x.npy", "float32"),
    ],
)
def test_a_bad_input_gets_one_message(spec, cause):
    np.save("x.npy", np.zeros((1, 3, 96, 96)))
    (message,) = convopt(f"run model.onnx --input {spec} -o y.npz", exit_code=2).stderr.splitlines()
    assert cause in message
    assert not Path("y.npz").exists()


def test_a_failed_compile_leaves_everything_as_it_was(monkeypatch):
    Path("out.onnx").write_bytes(b"precious")
    convopt("compile model.onnx -o out.onnx --algorithm ntt", exit_code=2)
    convopt("compile model.onnx -o absent/out.onnx", exit_code=2)

    def disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "replace", disk_full)
    assert "No space left" in convopt("compile model.onnx -o out.onnx", exit_code=2).stderr
    assert Path("out.onnx").read_bytes() == b"precious"
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "out.onnx"]


@pytest.mark.thorough
@pytest.mark.parametrize("command", ["verify", "bench --seconds 0.1"])
def test_a_feed_that_empties_a_pools_map_does_not_crash_the_reference(command):
    """With 16 channels, onnxruntime's optimised pool divides by zero, which ends the process."""
    graph = Graph()
    x = graph.conv(graph.input(1, 16, "h", "w"), 16, 16)
    onnx.save(graph.model(graph.Relu(graph.MaxPool(x, kernel_shape=[3, 3])), x), "pool.onnx")
    np.save("x.npy", np.ones((1, 16, 2, 2), np.float32))
    line = f"-m convopt {command} pool.onnx --input x.npy"
    process = subprocess.run([sys.executable, *line.split()], capture_output=True, check=False)
    assert process.returncode == 0, process.stderr
