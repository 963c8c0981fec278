"""The inner loops of the Arm kernels under llvm-mca's model of each target's core.

It needs llvm-mca 19 or later (conda-forge: llvm-tools).
These are a model's cycles with every load in L1, not times.
Each figure is for one vector product. A limit is the figure for a loop of that instruction alone.
It fails if any loop that multiplies keeps a vector on the stack.

python benchmarks/arm_cycles.py
"""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

from convopt.algorithms import Convolution, IntegerProperties
from convopt.algorithms.catalogue import ALGORITHMS
from convopt.arithmetic.epilogue import Epilogue, Instruction, Result
from convopt.codegen import ir
from convopt.codegen.machine_code import cross_compile
from convopt.executors.native.step_code import emit_step
from convopt.kernels.encoding import Encoding
from convopt.kernels.window import Axis, Window
from convopt.program.schedule import Recipe
from convopt.targets import Target, find_target

_ITERATIONS = 100
TARGETS = ("cortex-a55", "cortex-a72", "neoverse-n1", "neoverse-v1", "neoverse-v2")


def layer(
    inputs: int, outputs: int, taps: int = 1, groups: int = 1, dtype: str = ""
) -> Convolution:
    axis = Axis(taps, padding=(taps // 2, taps // 2))
    convolution = Convolution(inputs, outputs, groups, Window(axis, axis))
    return (
        replace(convolution, integers=IntegerProperties(Encoding(dtype), True, 1, 1))
        if dtype
        else convolution
    )


KERNELS = {
    "gemm": ("gemm", layer(96, 96)),
    "gemm, 24 channels": ("gemm", layer(72, 24)),
    "direct 3x3": ("direct", layer(64, 64, 3)),
    "winograd_f4": ("winograd_f4", layer(64, 64, 3)),
    "depthwise 3x3": ("depthwise", layer(64, 64, 3, 64)),
    "depthwise 5x5": ("depthwise", layer(64, 64, 5, 64)),
    "gemm, int8": ("gemm", layer(96, 96, dtype="int8")),
    "gemm, uint8": ("gemm", layer(96, 96, dtype="uint8")),
    "direct 3x3, uint8": ("direct", layer(64, 64, 3, dtype="uint8")),
}


def assembly(algorithm: str, convolution: Convolution, target: Target) -> str:
    relu = Epilogue((Instruction("Relu", (Result(0),)),))
    stage = (
        ALGORITHMS[algorithm](convolution),
        Epilogue(dtype="int32") if convolution.integers else relu,
    )
    module = ir.Module()
    emit_step(Recipe((stage,), (None, None)), "step", target, module)
    return cross_compile(module, target, as_assembly=True).decode()


def products(loop: str) -> int:
    return len(re.findall(r"\t(fmla|sdot)\t", loop))


def inner_loops(text: str) -> list[str]:
    """The blocks that multiply, and that branch to their own start."""
    blocks = re.findall(
        r"^(\.LBB\w+):\n((?:\t.*\n)*?\t(?:b\.\w+|[ct]bn?z)\t.*\1\n)", text, re.MULTILINE
    )
    return [f"{label}:\n{body}" for label, body in blocks if products(body)]


def spills(loop: str) -> int:
    """Loads and stores of vector registers on the stack, which show that a tile does not fit."""
    return len(re.findall(r"\t(?:ld|st)\w+\t(?:[qds]\d|\{ *v).*\[sp\b", loop))


@cache
def llvm_mca() -> str:
    """An older llvm-mca has no model of the Neoverse cores, and would use another core's."""
    for path in filter(None, map(shutil.which, ("llvm-mca", "llvm-mca-19"))):
        about = subprocess.run([path, "--version"], text=True, capture_output=True).stdout
        if (version := re.search(r"LLVM version (\d+)", about)) and int(version[1]) >= 19:
            return path
    sys.exit("This needs llvm-mca 19 or later on the PATH (conda-forge: llvm-tools)")


def cycles(loop: str, core: str) -> float:
    command = [llvm_mca(), "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_ITERATIONS}"]
    report = subprocess.run(command, input=loop, text=True, capture_output=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / _ITERATIONS


def limit(line: str, core: str) -> float:
    return cycles("\n".join(map(line.format, range(20))), core) / 20


def print_row(name: str, cells: list[str]) -> None:
    print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    targets, spilling = [*map(find_target, TARGETS)], []
    print_row("kernel", [*TARGETS])
    print("|---" * (1 + len(TARGETS)) + "|")
    for name, (algorithm, convolution) in KERNELS.items():
        cells = []
        for target in targets:
            if convolution.integers and not target.has_dot:
                cells.append("")
                continue
            loops = inner_loops(assembly(algorithm, convolution, target))
            loop = max(loops, key=products)
            spilling += [f"{name} on {target.name}"] * any(map(spills, loops))
            cells.append(f"{cycles(loop, target.name) / products(loop):.2f}")
        print_row(name, cells)
    fmla, sdot = "fmla v{}.4s, v30.4s, v31.s[0]", "sdot v{}.4s, v30.16b, v31.4b[0]"
    print_row("limit, FMLA", [f"{limit(fmla, core):.2f}" for core in TARGETS])
    print_row("limit, SDOT", [f"{limit(sdot, t.name):.2f}" if t.has_dot else "" for t in targets])
    sys.exit(f"An inner loop spills vectors: {', '.join(spilling)}" if spilling else 0)
