"""Exported networks, linked by a C compiler and run here or under qemu."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.contract import compile_preferring, hurtful, one_layer, weights_of, worst_share
from support.convolution import Case
from support.graphs import FOREIGN, MOBILENET, RESNET, Graph, assert_close, noise, run_reference
from support.quantised import float_network, quantised_network

import convopt
from convopt.cli.main import main
from convopt.export.features import FEATURE_TESTS
from convopt.targets import find_target, runs_here
from convopt.targets.host.processor import host_processor

STRICT_C = ["-std=c11", "-O1", "-Wall", "-Wextra", "-pedantic", "-Werror", "-pthread"]


@dataclass
class Machine:
    target: str
    compiler: tuple
    emulator: tuple = ()

    def run(self, folder, *sources, arguments=()):
        self.link(folder, *sources)
        return self.run_linked(folder, *arguments)

    def link(self, folder, *sources):
        for tool in (self.compiler[0], *self.emulator[:1]):
            if not shutil.which(tool):
                pytest.skip(f"needs {tool}")
        if not self.emulator and not runs_here(find_target(self.target)):
            pytest.skip(f"this CPU cannot run {self.target}")
        subprocess.run(
            [*self.compiler, *STRICT_C, *sources, "-lm", "-o", "program"], cwd=folder, check=True
        )

    def run_linked(self, folder, *arguments):
        return subprocess.run(
            [*self.emulator, "./program", *arguments], cwd=folder, capture_output=True, text=True
        )


CROSS = ("aarch64-linux-gnu-gcc", "-static")
A53 = Machine("cortex-a53", CROSS, ("qemu-aarch64", "-cpu", "cortex-a53"))
A55 = Machine("cortex-a55", CROSS, ("qemu-aarch64", "-cpu", "cortex-a76"))  # qemu has no A55
A72 = Machine("cortex-a72", CROSS, ("qemu-aarch64", "-cpu", "cortex-a72"))
HOST = Machine("host", ("cc",))

# Runs net once on the file "in", and writes every output to the file "out".
ONE_RUN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"
static _Alignas(64) char weights[NET_WEIGHTS_BYTES + 64], workspace[NET_WORKSPACE_BYTES + 64];
static _Alignas(64) char in[1 << 20], out[NET_OUTPUT_COUNT][1 << 20];
int main(int count, char **arguments) {
    const void *inputs[] = {in};
    void *outputs[NET_OUTPUT_COUNT];
    for (int n = 0; n < NET_OUTPUT_COUNT; n++) outputs[n] = out[n];
    if (!fread(weights, 1, NET_WEIGHTS_BYTES, fopen("net.weights", "rb"))) return 99;
    if (fread(in, 1, sizeof in, fopen("in", "rb")) != NET_INPUT0_BYTES) return 99;
    memset(workspace, 0xff, sizeof workspace);
    int shift = count > 1 ? atoi(arguments[1]) : 0;
    int status = net_run(weights, inputs, outputs, workspace + shift);
    for (int n = NET_WORKSPACE_BYTES; n < NET_WORKSPACE_BYTES + 64; n++)
        if (workspace[n] != (char)0xff) return 98;
    fwrite(out, 1, sizeof out, fopen("out", "wb"));
    fputs(NET_INPUT0_NAME, stdout);
    return status;
}
"""


def run_once(machine, folder, x, like=(), arguments=()):
    """Run the folder's network on `x`. Only the first call for a folder links the program."""
    if not (folder / "main.c").exists():
        (folder / "main.c").write_text(ONE_RUN)
        machine.link(folder, "main.c", "net.o")
    x.tofile(folder / "in")
    result = machine.run_linked(folder, *arguments)
    outputs = [
        np.fromfile(folder / "out", y.dtype, y.size, offset=index << 20).reshape(y.shape)
        for index, y in enumerate(like)
    ]
    return result, outputs


def odd_network():
    """Steps that have no kernel, and outputs that no step writes."""
    graph = Graph()
    x = graph.input(2, 6, 9, 7)
    wide = graph.Resize(graph.conv(x, 6, 10), "", np.float32([1, 1, 2, 2]), mode="linear")
    joined = graph.Concat(wide, graph.Mul(wide, graph.normal(10, 1, 1)), axis=1)
    y = graph.Softmax(
        graph.ConvTranspose(joined, graph.normal(20, 3, 3, 3), strides=[2, 2]), axis=1
    )
    return graph.model(
        y,
        graph.Flatten(y),
        graph.ReduceMean(graph.Flatten(wide), axes=[1]),
        graph.Identity(x),
        graph.Relu(
            graph.Add(graph.MatMul(x, graph.Transpose(x, perm=[0, 1, 3, 2])), graph.normal(9))
        ),
        graph.Shape(y),
    )


def speech_network():
    """Steps whose weights and tables are arranged by their operators."""
    graph = Graph()
    spectra = graph.STFT(graph.input(3, 600, 1), 70, np.hanning(320).astype(np.float32))
    x = graph.Transpose(graph.Reshape(spectra, np.array([3, 5, 322])), perm=[1, 0, 2])
    weights = graph.normal(2, 76, 322, scale=0.005), graph.normal(2, 76, 19, scale=0.2)
    y = graph.LSTM(x, *weights, hidden_size=19, direction="bidirectional")
    weights = graph.normal(1, 21, 19, scale=0.2), graph.normal(1, 21, 7, scale=0.2)
    graph.GRU(graph.Reshape(y, np.array([10, 3, 19])), *weights, hidden_size=7)
    return graph.model()


def volume_network():
    graph = Graph()
    x = graph.Conv(graph.input(1, 2, 5, 9, 8), graph.normal(12, 2, 3, 3, 3), pads=[1] * 6)
    x = graph.LeakyRelu(graph.InstanceNormalization(x, *graph.normal(2, 12)))
    x = graph.MaxPool(graph.Conv(x, graph.normal(9, 12, 3, 3, 3)), kernel_shape=[2] * 3)
    graph.ConvTranspose(x, graph.normal(9, 3, 2, 2, 2), strides=[2] * 3)
    return graph.model()


NETWORKS = {
    "volume": (volume_network, {"algorithm": {"conv3": "winograd_f4"}}),
    "speech": (speech_network, {}),
    "float": (lambda: float_network(1), {}),
    "transforms": (lambda: onnx.load(RESNET), {"algorithm": {"*": "winograd_f4", "stem": "fft"}}),
    "odd": (odd_network, {}),
    "uint8": (lambda: quantised_network("qdq", "uint8", True, True), {}),
    "int8": (
        lambda: quantised_network("operator", "int8", False, True),
        {"algorithm": "winograd_f4"},
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("machine", "network"),
    # The two cores have the same float32 code, and differ in how they multiply integers.
    [
        *((A55, name) for name in NETWORKS if name != "odd"),
        *((A53, name) for name in ("uint8", "int8", "odd")),
    ],
    ids=lambda each: getattr(each, "target", each),
)
def test_arm_gives_the_bits_of_this_machine(machine, network, tmp_path):
    make, options = NETWORKS[network]
    model = make()
    ((name, x),) = (feeds := noise(model, seed=5)).items()
    compiled = convopt.compile(model, {name: x.shape}, machine.target, **options)
    compiled.export(tmp_path)
    expected = compiled.session().run(None, feeds)
    result, outputs = run_once(machine, tmp_path, x, expected)
    assert result.returncode == 0
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    if "int8" not in network:
        assert_close(outputs, run_reference(model, feeds), 1e-4)


def inverted_residual():
    """One block of a MobileNet, which takes far less time to compile than a whole one."""
    graph = Graph()
    x = graph.conv(graph.input("n", 3, "h", "w", name="image"), 3, 8, strides=[2, 2])
    wide = graph.HardSwish(graph.conv(x, 8, 16, 1))
    wide = graph.Relu(graph.Conv(wide, graph.normal(16, 1, 3, 3), group=16, pads=[1] * 4))
    graph.Flatten(graph.GlobalAveragePool(graph.Add(x, graph.conv(wide, 16, 8, 1))))
    return graph.model()


@pytest.mark.parametrize(
    "machine", [A53, HOST, Machine("x86-64-v2", ("cc",))], ids=lambda each: each.target
)
def test_the_command_and_its_check_program(machine, tmp_path):
    onnx.save(onnx.load(MOBILENET) if machine is HOST else inverted_residual(), tmp_path / "m.onnx")
    options = [
        "--target",
        machine.target,
        "--threads",
        "3",
        "--name",
        "tiny",
        "--io-layout",
        "nhwc",
    ]
    command = [
        "export",
        str(tmp_path / "m.onnx"),
        *options,
        "--input-shape",
        "image=2,3,96,96",
        "-o",
        str(tmp_path / "new"),
    ]
    assert CliRunner().invoke(main, command).exit_code == 0
    folder = tmp_path / "new"
    assert "#define TINY_INPUT0_SHAPE {2, 96, 96, 3}" in (folder / "tiny.h").read_text()
    result = machine.run(folder, "tiny_check.c", "tiny.o", arguments=[".", "2"])
    assert result.returncode == 0
    assert re.findall(r"(\d) thread\(s\): right", result.stdout) == ["1", "3"]
    sample = np.fromfile(folder / "tiny.sample", np.float32)
    sample[-1] += 1
    sample.tofile(folder / "tiny.sample")
    assert machine.run_linked(folder, ".", "1").returncode == 1
    sample[:-1].tofile(folder / "tiny.sample")
    result = machine.run_linked(folder)
    assert result.returncode == 2
    assert "tiny.sample is too short" in result.stderr


def small_network(name="x", seed=0):
    graph = Graph(seed=seed)
    graph.conv(graph.input(1, 8, 9, 9, name=name), 8, 8)
    return graph.model()


def test_two_networks_link_into_one_program_with_libc_alone(tmp_path):
    for name in ("first", "second"):
        convopt.compile(small_network()).export(tmp_path, name)
    (tmp_path / "both.cc.c").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "int main(void) "
        "{ return first_run((void *)1, 0, 0, 0) + second_run((void *)1, 0, 0, 0); }\n"
    )
    assert HOST.run(tmp_path, "both.cc.c", "first.o", "second.o").returncode == 2 + 2
    symbols = subprocess.run(
        ["nm", "-g", "first.o"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert {*symbols.split()} & {"malloc", "calloc", "mmap", "timespec_get"} == set()
    assert re.findall(r" T (\w+)", symbols) == ["first_join", "first_run", "first_run_team"]


@pytest.mark.parametrize("machine", [A53, HOST], ids=lambda each: each.target)
def test_each_failure_has_its_code(machine, tmp_path):
    def status(x, **options):
        return run_once(machine, tmp_path, x, **options)[0].returncode

    def export(folder, seed):
        convopt.compile(
            small_network(seed=seed), target=machine.target, algorithm="winograd_f2"
        ).export(folder)

    export(tmp_path, 0)
    codes = dict(re.findall(r"#define NET_(\w+) (\d+)", (tmp_path / "net.h").read_text()))
    x = noise(small_network())["x"]
    assert status(x) == 0
    assert status(x, arguments=["-4"]) == int(codes["MISALIGNED"]) > 0
    export(tmp_path / "other", 1)
    shutil.copy(tmp_path / "other/net.weights", tmp_path)
    assert status(x) == int(codes["WRONG_WEIGHTS"]) > 0


@pytest.mark.thorough
@pytest.mark.parametrize("machine", [A53, HOST], ids=lambda each: each.target)
@pytest.mark.parametrize("algorithm", [("winograd_f4",), ("fft",), ("im2col", "paired")], ids=str)
def test_an_export_keeps_the_accuracy_contract(machine, algorithm, tmp_path):
    random, case = np.random.default_rng(0), Case(1, 90, 12, (3, 3), (1, 1), (1, 1), (1,) * 4)
    weights, shape = weights_of("normal", random, case.weight_shape), (4, 90, 9, 11)
    target = replace(find_target(machine.target), variants=("paired",))
    compiled = compile_preferring(one_layer(case, weights), shape, *algorithm, target=target)
    assert compiled.layers[0].algorithm == algorithm[0]
    names = "one NaN", "one infinity", "sentinel -9999", "silence beside noise"
    x = np.concatenate([hurtful(name, random, (1, *shape[1:])) for name in names])
    compiled.export(tmp_path, feeds={"x": x})
    expected = compiled.session().run(None, {"x": x})
    result, (y,) = run_once(machine, tmp_path, x, expected)
    assert result.returncode == 0
    assert worst_share(y, case.convolve, x, weights) <= 1
    np.testing.assert_array_equal(y, *expected)


@pytest.mark.parametrize("machine", [A53, HOST], ids=lambda each: each.target)
def test_an_export_skips_zeros(machine, tmp_path):
    random, case = np.random.default_rng(0), Case(1, 90, 70, (3, 3), (1, 1), (1, 1), (1,) * 4)
    weights, shape = weights_of("normal", random, case.weight_shape), (1, 90, 9, 11)
    target = replace(find_target(machine.target), variants=("sparse",))
    model = one_layer(case, weights)
    compiled = compile_preferring(model, shape, "direct", "sparse", target=target)
    assert compiled.layers[0].variant == "sparse"
    x = hurtful("one NaN", random, shape)
    x[x < 0.8] = 0
    compiled.export(tmp_path, feeds={"x": x})
    expected = compile_preferring(model, shape, "direct").session().run(None, {"x": x})
    result, (y,) = run_once(machine, tmp_path, x, expected)
    assert result.returncode == 0
    np.testing.assert_array_equal(y, *expected)


def test_a_name_stays_text_in_the_header(tmp_path):
    name = 'x" */ ??/\n#error é\\'
    convopt.compile(small_network(name)).export(tmp_path)
    assert run_once(HOST, tmp_path, np.zeros((1, 8, 9, 9), np.float32))[0].stdout == name


def test_exporting_twice_gives_the_same_files(tmp_path):
    compiled = convopt.compile(odd_network(), target="cortex-a53")
    first = compiled.export(tmp_path / "a")
    second = convopt.load(compiled.to_onnx()).export(tmp_path / "b")
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in second]


def test_a_segmenter_exports_and_reports_a_bad_index(tmp_path):
    graph = Graph()
    classes = graph.ArgMax(graph.MaxPool(graph.input(1, 5, 9, 7), kernel_shape=[1, 1]), axis=1)
    model = graph.model(classes, graph.Gather(graph.normal(4, 3), classes))
    with pytest.raises(convopt.ConvoptError, match=r"out of bounds.*--input"):
        convopt.compile(model).export(tmp_path, "net")
    x = noise(model)["x"]
    x[:, 4] = -9
    convopt.compile(model).export(tmp_path, "net", feeds={"x": x})
    expected = run_reference(model, {"x": x})
    result, outputs = run_once(HOST, tmp_path, x, expected)
    assert result.returncode == 0
    np.testing.assert_equal(outputs, expected)
    x[0, 4, 8, 6] = 9
    assert run_once(HOST, tmp_path, x)[0].returncode == 4
    assert "#define NET_BAD_INDEX 4" in (tmp_path / "net.h").read_text()


def test_an_output_of_varying_length_has_a_capacity_and_a_count(tmp_path):
    graph = Graph()
    x = graph.input(1, 40, 6)
    scores = graph.Transpose(graph.Slice(x, [4], [6], [2]), perm=[0, 2, 1])
    best = graph.NonMaxSuppression(graph.Slice(x, [0], [4], [2]), scores, [15], 0.2, 1.0)
    model = graph.model(graph.Gather(x, graph.Gather(best, 2, axis=1), axis=1), graph.Neg(x))
    convopt.compile(model, target=A72.target).export(tmp_path)
    defined = dict(re.findall(r"#define NET_OUTPUT0_(\w+) (.*)", (tmp_path / "net.h").read_text()))
    assert [defined[key] for key in ("VARYING_AXIS", "CAPACITY", "LENGTH_OUTPUT")] == [
        "1",
        "30",
        "2",
    ]
    some, counts = noise(model, seed=3)["x"], []
    # All 40 of these boxes score well and lie apart, which is more than the model keeps.
    crowded = np.float32(np.arange(40)[None, :, None] + [0, 0, 1, 1, 2, 2])
    for x in (-np.abs(some), some, crowded):
        rows, negated = run_reference(model, {"x": x})
        counts.append(count := rows.shape[1])
        expected = [np.pad(rows, [(0, 0), (0, 30 - count), (0, 0)]), negated, np.array(count)]
        result, outputs = run_once(A72, tmp_path, x, expected)
        assert result.returncode == 0
        np.testing.assert_equal(outputs, expected)
    assert 0 == counts[0] < counts[1] < counts[2] == 30


def test_outputs_that_no_step_touches(tmp_path):
    graph = Graph()
    model = graph.model(graph.input(3, 2), graph.Neg(graph.normal(4)))
    convopt.compile(model).export(tmp_path)
    expected = run_reference(model, feeds := noise(model))
    np.testing.assert_equal(run_once(HOST, tmp_path, feeds["x"], expected)[1], expected)


@pytest.mark.parametrize(
    ("target", "features", "missing_by_cpu"),
    [
        (
            "neoverse-v2",
            None,
            {"cortex-a53": "dotprod", "cortex-a72": "dotprod", "neoverse-n1": None},
        ),
        ("cortex-a72", ("neon", "fullfp16"), {"cortex-a72": "fullfp16"}),
        # Without xsave, the system would not save the AVX registers.
        ("x86-64-v3", None, {"Nehalem": "avx2", "Haswell,-xsave": "avx2", "Haswell": None}),
        ("x86-64-v4", None, {"Haswell": "avx512f"}),
    ],
)
def test_the_check_program_names_a_feature_that_the_cpu_lacks(
    target, features, missing_by_cpu, tmp_path
):
    graph, target = Graph(), find_target(target)
    x, scaling = graph.input(4, 16, dtype=np.int8), (0.1, np.int8(0))
    weights = graph.random.integers(-99, 99, (16, 8), np.int8)
    graph.QLinearMatMul(x, *scaling, weights, *scaling, 9.0, np.int8(0))
    target = replace(target, features=features or target.features)
    convopt.compile(graph.model(), target=target, threads=1).export(tmp_path)
    compiler = (f"{target.architecture}-linux-gnu-gcc", "-static")
    machine = Machine(target.name, compiler, (f"qemu-{target.architecture}",))
    machine.link(tmp_path, "net_check.c", "net.o")
    for cpu, missing in missing_by_cpu.items():
        result = replace(machine, emulator=(*machine.emulator, "-cpu", cpu)).run_linked(tmp_path)
        assert result.returncode == (3 if missing else 0), cpu
        assert re.findall(r"lacks (\w+)", result.stderr) == ([missing] if missing else [])


@pytest.mark.skipif(host_processor().architecture != "x86_64", reason="CPUID is x86's")
def test_every_feature_of_this_cpu_is_found_as_llvm_finds_it(tmp_path):
    convopt.compile(small_network()).export(tmp_path)
    tests = FEATURE_TESTS["x86_64"]
    body = "".join(f'if (net_cpu_has{tuple(bit)}) puts("{name}");' for name, bit in tests.items())
    (tmp_path / "main.c").write_text(
        f'#include <stdio.h>\n#include "net.h"\nint main(void) {{ {body} }}\n'.replace(";", ";\n")
    )
    found = HOST.run(tmp_path, "main.c").stdout.split()
    assert {*found} == tests.keys() & host_processor().features


def refused():
    dynamic, foreign, in_numpy = Graph(), Graph(), Graph()
    dynamic.conv(dynamic.input("n", 3, 8, 8), 3, 4)
    foreign.foreign(foreign.conv(foreign.input(1, 3, 8, 8), 3, 4), name="wave")
    x = in_numpy.conv(in_numpy.input(1, 3, 8, 8), 3, 4)
    in_numpy.Mod(x, 2.0, fmod=1, name="rest")
    yield dynamic.model(), {}, "net", "input 'x' has no fixed shape.*--input-shape"
    yield foreign.model(), {}, "net", f"onnxruntime for 'wave' .{FOREIGN}"
    yield in_numpy.model(), {}, "net", "NumPy for 'rest' .Mod"
    yield small_network(), {"target": "edge-tpu"}, "net", "only estimated.*--target"
    unknown = replace(find_target("cortex-a72"), features=("neon", "sm4"))
    yield small_network(), {"target": unknown}, "net", "no test of whether a CPU has 'sm4'"
    yield small_network(), {}, "../net", "must be a letter"


@pytest.mark.parametrize(
    ("model", "options", "name", "message"), list(refused()), ids=lambda each: ""
)
def test_refusals_name_the_cause_and_write_nothing(model, options, name, message, tmp_path):
    with pytest.raises(convopt.ConvoptError, match=message):
        convopt.compile(model, **options).export(tmp_path / "out", name)
    assert not list(tmp_path.iterdir())


def test_a_compiled_file_keeps_its_target_and_its_budget(tmp_path):
    def export(*options):
        return CliRunner().invoke(
            main, ["export", str(tmp_path / "m.onnx"), "-o", str(tmp_path), *options]
        )

    convopt.compile(small_network(), target="cortex-a53").save(tmp_path / "m.onnx")
    assert export("--threads", "2").exit_code == 0
    assert '#define NET_TARGET "cortex-a53"' in (tmp_path / "net.h").read_text()
    calibration = [noise(small_network(), seed) for seed in range(2)]
    convopt.compile(small_network(), max_error=0.1, calibration=calibration).save(
        tmp_path / "m.onnx"
    )
    assert "would lose its error budget" in export("--threads", "2").output
    in_place = ["compile", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.onnx"), "--strict"]
    assert "would lose its error budget" in CliRunner().invoke(main, in_place).output
    assert export().exit_code == 0
    assert "#define NET_MAX_ERROR 0.1" in (tmp_path / "net.h").read_text()


def test_the_check_program_expects_the_exported_schedule_on_a_given_input(tmp_path):
    """Any other schedule would round a few of these steps the other way."""
    graph = Graph()
    x = graph.conv(graph.conv(graph.Sqrt(graph.input(1, 16, 30, 30)), 16, 256), 256, 256, 1)
    graph.QuantizeLinear(x, 0.02, np.uint8(128))
    compiled = convopt.compile(graph.model(), threads=1, algorithm={"conv1": "winograd_f2"})
    compiled.export(tmp_path, feeds={"x": np.abs(noise(graph.model())["x"])})
    assert "right, status 0, error 0," in HOST.run(tmp_path, "net_check.c", "net.o").stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_a_full_disk_replaces_no_file(tmp_path):
    graph = Graph()
    graph.conv(graph.input(1, 4, 5, 5), 4, 4)
    (tmp_path / "net.sample").write_bytes(b"old")
    (tmp_path / "net.h").symlink_to("/dev/full")
    with pytest.raises(convopt.ConvoptError, match="No space"):
        convopt.compile(graph.model()).export(tmp_path)
    assert (tmp_path / "net.sample").read_bytes() == b"old"
    assert {path.name for path in tmp_path.iterdir()} == {"net.sample", "net.h"}
