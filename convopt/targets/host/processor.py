"""The host's instruction set."""

import sys
from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm
from numpy._core._multiarray_umath import (  # type: ignore[import-not-found]
    __cpu_features__ as numpy_features,
)

from convopt.support.interrupts import uninterrupted

# LLVM does not detect these Arm features, but NumPy does. Each is listed under LLVM's name.
_NUMPY_NAMES = {"neon": "ASIMD", "dotprod": "ASIMDDP", "fullfp16": "ASIMDHP"}


@dataclass(frozen=True)
class Processor:
    """Every name is spelt as LLVM spells it."""

    triple: str
    name: str
    features: frozenset[str]

    @property
    def system(self) -> str:
        """The architecture and the operating system, without that system's version."""
        return f"{self.architecture} {sys.platform}"

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")


@cache
@uninterrupted
def host_processor() -> Processor:
    features = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    features |= {name for name, alias in _NUMPY_NAMES.items() if numpy_features[alias]}
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), frozenset(features))
