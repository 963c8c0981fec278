"""The time and peak memory of every command and call, on a tiny, a usual and two large models.

Each command and call is timed in a process of its own. Exits 1 if a target is missed.

python benchmarks/doors.py [commands] [calls] [sizes] [numpy] [annotated]
python benchmarks/doors.py pytorch    (needs the `torch` extra and torchvision)
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from suite import SUITE, networks_named

import convopt
from convopt.graph.handover import OnnxRuntime
from convopt.graph.one_layer import one_layer
from convopt.support.timing import time_alternately

MODELS = {
    "tiny": Path(__file__).resolve().parents[1] / "samples/tiny_resnet.onnx",
    # Nothing is tuned on DenseNet or Inception.
    **{
        each.name: each.path for each in networks_named(("densenet121", "resnet50", "inception_v3"))
    },
}
# Each command's label, and its further arguments. They run in a scratch folder, in this order.
COMMANDS = {
    "compile": "MODEL -o out.onnx",
    "compile --sample": "x.npy MODEL -o out.onnx",
    "compile --camera-input": "{port} --mean 0.5 --std 0.25 MODEL -o out.onnx",
    "compile --max-error": "0.05 --calibration many.npy MODEL -o out.onnx",
    "compile --verify": "MODEL -o out.onnx",
    "compile --fused": "MODEL -o out.onnx",
    "bundle": "MODEL -o out.bundle",
    # On noise, a trained network's errors are too erratic for a real budget.
    "quantise": "--max-error 100 --calibration many.npy MODEL -o int8.onnx",
    "verify --against": "MODEL int8.onnx",
    "verify": "MODEL",
    "inspect": "MODEL",
    "inspect --html": "page.html MODEL",
    "run": "--input x.npy MODEL",
    "exec": "app.py MODEL",
    "bench": "--seconds 0.5 MODEL",
    "bench --profile": "--seconds 0.5 MODEL",
    "bench --profile --beside": "--seconds 0.5 MODEL",
    "export": "--target cortex-a55 --input-shape {port}={shape} MODEL -o net",
}
APPLICATION = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {session.get_inputs()[0].name: numpy.load("x.npy")})
"""
# In seconds, on the large model.
COMMAND_TARGETS = {"compile": 4, "inspect": 4, "verify": 20}
START_TARGET, FIRST_SESSION_TARGET, LATER_SESSION_TARGET = 0.2, 6, 0.3
MEMORY_TARGET, PIXEL_TARGET, NUMPY_TARGET = 5, 1.3, 6  # ratios
SESSION_ROUNDS = 7
NOISE = 1.05  # "no slower" is judged to within this


class Figure(NamedTuple):
    what: str
    value: float
    unit: str
    most: float | None = None


def process(*command: object, cache: str | None = None) -> tuple[float, float, str]:
    """Seconds, peak MiB, and the last line of its output."""
    environment = os.environ | ({"CONVOPT_CACHE_DIR": cache} if cache else {})
    # A child's peak starts from its parent's, so a small launcher stands between.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run([sys.executable, *sys.argv[1:]], check=True);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    arguments = [sys.executable, "-c", launcher, *map(str, command)]
    output = subprocess.run(
        arguments, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    *_, last, totals = ["", *output.splitlines()]
    seconds, kibibytes = map(float, totals.split())
    return seconds, kibibytes / 1024, last


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def commands(folder: Path) -> Iterator[Figure]:
    for arguments in (("-m", "convopt", "--help"), ("-c", "import convopt")):
        yield Figure(
            " ".join(arguments[1:]),
            min(process(*arguments)[0] for _ in range(3)),
            "s",
            START_TARGET,
        )
    for command in ("targets", "calibrate"):
        yield from _cost(command, process("-m", "convopt", command)[:2])
    (folder / "app.py").write_text(APPLICATION)
    for name, path in MODELS.items():
        ((port, shape),) = convopt.InferenceSession(path).compiled.provenance.input_shapes.items()
        np.save(folder / "x.npy", noise(*shape))
        np.save(folder / "many.npy", noise(16, *shape))
        for command, rest in COMMANDS.items():
            words = f"{command} {rest}".format(port=port, shape=",".join(map(str, shape))).split()
            arguments = (path if word == "MODEL" else word for word in words)
            seconds, memory, _ = process("-m", "convopt", *arguments)
            most = COMMAND_TARGETS.get(command) if name == "resnet50" else None
            yield Figure(f"{command}, {name}", seconds, "s", most)
            room = (
                MEMORY_TARGET * path.stat().st_size / 2**20
                if most and command != "verify"
                else None
            )
            yield Figure(f"{command}, {name}", memory, "MiB", room)


def _cost(what: str, measured: tuple[float, float], most: float | None = None) -> Iterator[Figure]:
    yield Figure(what, measured[0], "s", most)
    yield Figure(what, measured[1], "MiB")


def calls(folder: Path) -> Iterator[Figure]:
    def timed(statement: str, path: Path) -> tuple[float, float]:
        """Imports, plug-ins' too, are left aside, with the garbage collection they make due."""
        script = (
            "import gc, sys, time, onnxruntime, convopt.drop_in.opening;"
            "import convopt.verification.verify;"
            "from importlib.metadata import distribution;"
            "[each.load() for each in distribution('convopt').entry_points if '.' in each.group];"
            f"path = sys.argv[1]; gc.collect(); start = time.perf_counter(); {statement};"
            "print(time.perf_counter() - start)"
        )
        _, memory, seconds = process("-c", script, path, cache=str(folder / path.stem))
        return float(seconds), memory

    for name, path in MODELS.items():
        shapes = convopt.compile(path).provenance.input_shapes  # An export needs them stated.
        convopt.compile(path, shapes).save(saved := folder / path.name)
        convopt.load(saved).bundle(bundle := folder / "model.bundle")
        np.save(folder / "many.npy", noise(16, *next(iter(shapes.values()))))
        ours = "convopt.InferenceSession(path)"
        yield from _cost(f"first session, {name}", timed(ours, path), FIRST_SESSION_TARGET)
        sides = ("onnxruntime.InferenceSession(path)", path), (ours, path), (ours, saved)
        rounds = [[timed(*side) for side in sides] for _ in range(SESSION_ROUNDS)]
        theirs, plain, compiled = (sorted(side) for side in zip(*rounds, strict=True))
        for rank, index in (("best", 0), ("median", SESSION_ROUNDS // 2)):
            most = max(LATER_SESSION_TARGET, 2 * theirs[index][0])
            yield from _cost(f"onnxruntime's session, {rank}, {name}", theirs[index])
            yield from _cost(f"later session, {rank}, {name}", plain[index], most)
            yield from _cost(f"later session, compiled, {rank}, {name}", compiled[index], most)
        for what, statement, source in (
            ("convopt.compile", "convopt.compile(path).layers", path),
            ("convopt.load", "convopt.load(path).layers", saved),
            ("convopt.load_bundle", "convopt.load_bundle(path)", bundle),
            ("convopt.install", "convopt.install()", path),
            ("convopt.verify", "convopt.verify(path)", path),
            ("convopt.quantise", "convopt.quantise(path, 'many.npy', 100)", path),
            ("load and save", "convopt.load(path).save('copy.onnx')", saved),
            ("load and bundle", "convopt.load(path).bundle('copy.bundle')", saved),
            ("load and export", "convopt.load(path).export('net')", saved),
        ):
            yield from _cost(f"{what}, {name}", timed(statement, source))
    yield from _other_ways_to_run()
    for op_type, model in (("Relu", _relu()), ("Conv", one_layer(8, 8, 4, 1))):
        feeds = {model.graph.input[0].name: noise(1, 8, 4, 4)}
        sessions = (
            convopt.InferenceSession(model, strict=True),
            onnxruntime.InferenceSession(model.SerializeToString()),
        )
        yield Figure(
            f"run of one {op_type}, over onnxruntime's",
            _ratio(*(partial(each.run, None, feeds) for each in sessions)),
            "x",
            NOISE,
        )


def _other_ways_to_run() -> Iterator[Figure]:
    session = convopt.InferenceSession(MODELS["tiny"])
    feeds, binding, results = {"image": noise(1, 3, 96, 96)}, session.io_binding(), SimpleQueue()
    binding.bind_cpu_input("image", feeds["image"])
    binding.bind_output(session.get_outputs()[0].name)

    def run_async() -> None:
        session.run_async(None, feeds, lambda outputs, *_: results.put(outputs), None)
        results.get()

    bound, plain = partial(session.run_with_iobinding, binding), partial(session.run, None, feeds)
    for name, way in (("run_async", partial(run_async)), ("run_with_iobinding", bound)):
        yield Figure(f"{name}, over run, tiny", _ratio(way, plain), "x")


def sizes(folder: Path) -> Iterator[Figure]:
    """One session, costed at 224x224, meets the other sizes as a service would."""
    for network in networks_named(("mobilenet_v2", "efficientnet_b0", "resnet18", "resnet50")):
        model = onnx.load(network.path)
        for value, axes in ((model.graph.input[0], (0, 2, 3)), (model.graph.output[0], (0,))):
            for axis in axes:
                value.type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
        session = convopt.InferenceSession(model)
        usual, batch, large = (
            partial(session.run, None, {"input": noise(*shape)})
            for shape in ((1, 3, 224, 224), (16, 3, 224, 224), (1, 3, 1080, 1920))
        )
        yield Figure(
            f"an image of 16, over one alone, {network.name}", _ratio(batch, usual) / 16, "x", NOISE
        )
        pixels = 1080 * 1920 / 224**2
        yield Figure(
            f"a pixel at 1080p, over one at 224x224, {network.name}",
            _ratio(large, usual) / pixels,
            "x",
            PIXEL_TARGET,
        )


def numpy(folder: Path) -> Iterator[Figure]:
    """On one thread, if OMP_NUM_THREADS=1 holds NumPy's BLAS to that."""
    ratios = []
    for network in SUITE:
        feeds = {"input": noise(1, 3, network.size, network.size)}
        sessions = (
            convopt.InferenceSession(network.path, backend="numpy", threads=1),
            OnnxRuntime(network.path, 1),
        )
        ratios.append(_ratio(*(partial(each.run, None, feeds) for each in sessions)))
        yield Figure(f"NumPy over onnxruntime, {network.name}", ratios[-1], "x")
    yield Figure(
        "NumPy over onnxruntime, geometric mean", geometric_mean(ratios), "x", NUMPY_TARGET
    )


def annotated(folder: Path) -> Iterator[Figure]:
    for network in SUITE:
        convopt.compile(network.path).save(folder / "annotated.onnx")
        feeds = {"input": noise(1, 3, network.size, network.size)}
        runs = (
            partial(OnnxRuntime(path, 1).run, None, feeds)
            for path in (folder / "annotated.onnx", network.path)
        )
        yield Figure(
            f"the annotated file over its source, in onnxruntime, {network.name}",
            _ratio(*runs),
            "x",
            NOISE,
        )


def pytorch(folder: Path) -> Iterator[Figure]:
    """`torch.compile` in this process, with an empty cache, against PyTorch's eager mode."""
    import torch
    import torchvision

    torch.set_grad_enabled(False)
    torch.compile(torch.nn.ReLU(), backend="convopt")(torch.randn(4))  # This pays for the imports.
    for name in ("squeezenet1_1", "densenet121", "resnet50", "inception_v3"):
        model, x = torchvision.models.get_model(name), torch.from_numpy(noise(1, 3, 299, 299))
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None  # One batch then sets its statistics.
        model(torch.cat([x, -x]))
        model.eval()
        for label, is_frozen in (("torch.compile", False), ("torch.compile, frozen", True)):
            torch.compiler.reset()
            compiled = torch.compile(model, backend="convopt", options={"frozen": is_frozen})
            start = time.perf_counter()
            compiled(x)
            if not is_frozen:  # The second form finds its code in the cache.
                yield Figure(f"{label}, first call, {name}", time.perf_counter() - start, "s")
            ratio = _ratio(partial(compiled, x), partial(model, x))
            yield Figure(f"{label}, over eager mode, {name}", ratio, "x", 1)


def _relu() -> onnx.ModelProto:
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    return onnx.parser.parse_model(
        header + "relu (float[1,8,4,4] x) => (float[1,8,4,4] y) { y = Relu(x) }"
    )


def _ratio(first: partial, second: partial) -> float:
    timings = time_alternately({"first": first, "second": second}, 0.6)
    return timings["first"].median / timings["second"].median


if __name__ == "__main__":
    usual = {part.__name__: part for part in (commands, calls, sizes, numpy, annotated)}
    missed, parts = [], usual | {"pytorch": pytorch}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["CONVOPT_CACHE_DIR"] = str(Path(scratch, "cache"))
        # An installed package has its bytecode, whatever this environment says.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(scratch, "bytecode"))
        # An untimed command writes that bytecode, so that the first timed one does not.
        process("-m", "convopt", "verify", MODELS["tiny"], cache=str(Path(scratch, "warm-up")))
        for figure in (
            each for name in sys.argv[1:] or usual for each in parts[name](Path(scratch))
        ):
            is_over = figure.most is not None and figure.value > figure.most
            limit = f"  (at most {figure.most:.3g}{': MISSED' * is_over})" if figure.most else ""
            print(
                f"{figure.what:72}{figure.value:8.{0 if figure.unit == 'MiB' else 2}f} "
                f"{figure.unit}{limit}",
                flush=True,
            )
            missed += [figure] * is_over
    sys.exit(f"Missed {len(missed)} target(s)" if missed else 0)
