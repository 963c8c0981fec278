"""The file that holds a bundle, or a program in the cache.

    a magic line
    one line of JSON: the system and build that wrote it, and the size of each section
    the sections, each padded to a cache line: the records as JSON, and then their arrays
    a checksum

It is read and not mapped, since a mapped file that is overwritten kills the process.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np

import convopt
from convopt.arithmetic.primitives import Array
from convopt.codegen.object_cache import generator_version
from convopt.errors import ModelError
from convopt.executors.executor import aligned_bytes
from convopt.kernels.allocation import empty_weights, invite_huge_pages, map_pages
from convopt.program.memory import ALIGNMENT
from convopt.support.parallel import PIECE_BYTES, map_in_threads
from convopt.support.serialisation import deserialise, serialise
from convopt.targets.host.processor import host_processor
from convopt.targets.memory import check_free_memory

MAGIC = b"convopt bundle\n"
_LONGEST_HEADER = 1 << 24
_SUMMED_WORDS = 512
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DAMAGED = "is damaged or truncated"


def sections_of(value: object) -> list[Array]:
    text, buffers = serialise(value)
    return [np.frombuffer(text.encode(), np.uint8), *buffers]


def write_archive(sections: Sequence[Array], file: BinaryIO) -> None:
    header = json.dumps({**_writer(), "sizes": [*map(len, sections)]}).encode() + b"\n"
    file.write(MAGIC + header)
    for section in sections:
        file.write(section.data)
        file.write(bytes(-len(section) % ALIGNMENT))
    file.write(_checksum(header, sections))


def read_archive(file: BinaryIO, threads: int = 1) -> Any:
    if file.read(len(MAGIC)) != MAGIC:
        raise ModelError("is not a bundle: make one with `convopt bundle`")
    try:
        fields = json.loads(header := file.readline(_LONGEST_HEADER))
        sizes = [int(size) for size in fields["sizes"]]
        _check_writer({key: str(fields[key]) for key in _writer()})
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(_DAMAGED) from error
    *starts, total = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    if file.tell() + total + _CHECKSUM_BYTES != os.fstat(file.fileno()).st_size:
        raise ModelError(_DAMAGED)
    check_free_memory(total)
    data = aligned_bytes(total, empty_weights)
    _read_into(data, file, threads)
    invite_huge_pages(data)
    sections = [data[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    if file.read() != _checksum(header, sections):
        raise ModelError(_DAMAGED)
    return deserialise(sections[0].tobytes(), sections[1:])


def _read_into(data: Array, file: BinaryIO, threads: int) -> None:
    """Fill `data` from the file. If the file shrinks meanwhile, the checksum will not match."""
    if sys.platform != "linux":
        file.readinto(data)  # type: ignore[attr-defined]
        return
    origin = file.tell()

    def read(start: int) -> None:
        map_pages(piece := data[start : start + PIECE_BYTES])
        while len(piece) and (count := os.preadv(file.fileno(), [piece.data], origin + start)):
            piece, start = piece[count:], start + count

    map_in_threads(read, range(0, len(data), PIECE_BYTES), len(data), threads)
    file.seek(origin + len(data))


def _writer() -> dict[str, str]:
    return {
        "system": host_processor().system,
        "version": convopt.__version__,
        "build": generator_version(),
    }


def _check_writer(theirs: dict[str, str]) -> None:
    """Refuse a file from another system or build, whose argument tables could differ."""
    ours = _writer()
    if theirs["system"] != ours["system"]:
        problem = f"holds code for {theirs['system']}, but this is {ours['system']}"
    elif theirs["version"] != ours["version"]:
        problem = f"was made by convopt {theirs['version']}, but this is {ours['version']}"
    elif theirs["build"] != ours["build"]:
        problem = "was made by another build of convopt"
    else:
        return
    raise ModelError(f"{problem}: make it again with `convopt bundle`")


def _checksum(header: bytes, sections: Iterable[Array]) -> bytes:
    """Hashing the weights would take longer than reading them, so each 4 KiB is summed first.

    Each word is multiplied by an odd number of its own, so that moving a word changes the sum too.
    """
    digest, factors = hashlib.sha256(header), 2 * np.arange(_SUMMED_WORDS, dtype=np.uint64) + 1
    for section in sections:
        whole = len(section) - len(section) % (8 * _SUMMED_WORDS)
        if whole:
            blocks = section[:whole].view(np.uint64).reshape(-1, _SUMMED_WORDS)
            digest.update(np.einsum("bw,w->b", blocks, factors))
        digest.update(section[whole:].data)
    return digest.digest()
