"""Object code kept on disk, so that a kernel is generated once on a machine."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from llvmlite import ir

from convopt.codegen.machine_code import compile_module
from convopt.support.cache import ENTRY_PREFIX, entry_path, evict, mark_used, write_entry
from convopt.support.progress import track
from convopt.targets import Target
from convopt.targets.host.processor import host_processor

Generator = Callable[[ir.Module], None]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def symbol_for(description: object, target: Target) -> str:
    """A name that changes with anything that could change the code."""
    machine = (
        host_processor().system,
        target.features,
        target.lanes,
        target.registers,
        target.l1_bytes,
        target.l2_bytes,
        target.scratch_limit,
    )
    key = repr((description, machine, generator_version()))
    return ENTRY_PREFIX + hashlib.sha256(key.encode()).hexdigest()[:32]


def object_code(
    generators: Mapping[str, Generator], target: Target, held: dict[str, bytes] | None = None
) -> dict[str, bytes]:
    """The code of each symbol: from `held`, from the cache, or else generated and kept."""
    held = {} if held is None else held
    objects = {symbol: held.get(symbol) or read_cached("objects", symbol) for symbol in generators}
    missing = [symbol for symbol, image in objects.items() if not image]
    for symbol in track(missing, "Generating code"):
        module = ir.Module()
        generators[symbol](module)
        objects[symbol] = compile_module(module, target)
        write_cached("objects", symbol, objects[symbol])
    if missing:
        evict()
    held.update(objects)
    return objects


def read_cached(kind: str, symbol: str) -> bytes:
    # LLVM loads most damaged objects without complaint, hence the checksum.
    with suppress(OSError):
        stored = (path := entry_path(kind, symbol)).read_bytes()
        checksum, image = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(symbol, image):
            mark_used(path)
            return image
    return b""


def write_cached(kind: str, symbol: str, image: bytes) -> None:
    write_entry(entry_path(kind, symbol), lambda file: file.write(_checksum(symbol, image) + image))


def _checksum(symbol: str, image: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + image).digest()


@cache
def generator_version() -> str:
    """A digest of the source itself, since a version number is easily left unchanged."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
