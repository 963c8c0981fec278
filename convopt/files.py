"""Writing a file so that readers see the old one or the new one, never a part."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from convopt.errors import ConvoptError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block has succeeded."""
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device must be written to, not replaced.
            with path.open("wb") as file:
                yield file
            return
        final = path.resolve()
        draft = final.with_name(f".{uuid.uuid4().hex}.part")
        try:
            with draft.open("xb") as file:
                yield file
            if final.exists():
                shutil.copymode(final, draft)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConvoptError(f"cannot write {path}: {error.strerror}") from error
