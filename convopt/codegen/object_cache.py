"""Object code kept on disk, so that a kernel is generated once on a machine."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import ir
from platformdirs import user_cache_path

from convopt.codegen.machine_code import compile_module
from convopt.errors import ConvoptError
from convopt.support.files import replacing
from convopt.support.log import log
from convopt.support.progress import track
from convopt.support.serialisation import serialise
from convopt.targets import Target
from convopt.targets.host.processor import host_processor

Generator = Callable[[ir.Module], None]
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_first_warning = iter([True])  # Taking its one item is atomic, so threads cannot both warn.


def cache_folder() -> Path:
    return Path(os.environ.get("CONVOPT_CACHE_DIR") or user_cache_path("convopt"))


def symbol_for(description: object, target: Target) -> str:
    """A name that changes with anything that could change the code.

    `description` must be serialisable, so that no value in it can pass for another.
    """
    machine = (
        target.features,
        target.lanes,
        target.registers,
        target.l1_bytes,
        target.l2_bytes,
        target.scratch_limit,
    )
    text, arrays = serialise((description, machine, _generator_version()))
    parts = (hashlib.sha256(part).digest() for part in (text.encode(), *map(bytes, arrays)))
    return "convopt_" + hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def object_code(generators: Mapping[str, Generator], target: Target) -> dict[str, bytes]:
    """The code of each symbol: from the cache where that is sound, else generated and kept."""
    objects = {symbol: read_cached("objects", symbol) for symbol in generators}
    for symbol in track([name for name, image in objects.items() if not image], "Generating code"):
        module = ir.Module()
        generators[symbol](module)
        objects[symbol] = compile_module(module, target)
        write_cached("objects", symbol, objects[symbol])
    return objects


def read_cached(kind: str, symbol: str) -> bytes:
    # LLVM loads most damaged objects without complaint, hence the checksum.
    with suppress(OSError):
        stored = _path(kind, symbol).read_bytes()
        checksum, image = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(symbol, image):
            return image
    return b""


def write_cached(kind: str, symbol: str, image: bytes) -> None:
    """A cache that cannot be written costs only time, so it gets one warning and no error."""
    try:
        _path(kind, symbol).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(_path(kind, symbol)) as file:
            file.write(_checksum(symbol, image) + image)
    except (OSError, ConvoptError) as error:
        # Windows refuses to replace an entry that another process has just written and is reading.
        if not read_cached(kind, symbol) and next(_first_warning, False):
            cause = error.__cause__ or error
            log.warning(
                "convopt: cannot write the code cache in %s (%s), so every process will generate "
                "its code again. Set CONVOPT_CACHE_DIR to a folder that it can write.",
                cache_folder(),
                getattr(cause, "strerror", cause),
            )


def _path(kind: str, symbol: str) -> Path:
    return cache_folder() / kind / symbol


def _checksum(symbol: str, image: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + image).digest()


@cache
def _generator_version() -> str:
    """A digest of the source itself, since a version number is easily left unchanged."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {host_processor().triple}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
