"""A write that is cut short leaves the old file, and no draft."""

import os
import subprocess
import sys

import pytest
from support.hosting import interrupt_everywhere

from convopt.support import files


@pytest.fixture(params=["nameless drafts", "named drafts"])
def path(request, tmp_path, monkeypatch):
    if request.param == "named drafts":
        monkeypatch.setattr(files, "_DESCRIPTORS", tmp_path / "absent")
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def write(path):
    with files.replacing(path) as file:
        file.write(b"ne")
        file.write(b"w")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere(path):
    def check():
        assert path.read_bytes() in (b"old", b"new")
        if sys.platform != "win32":  # There, a draft that is still open waits to be swept.
            assert list(path.parent.iterdir()) == [path]

    assert interrupt_everywhere(lambda: write(path), check) > 50
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has nameless files")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_process_that_is_killed(tmp_path, name):
    script = f"""
import pathlib, signal, convopt.support.files
with convopt.support.files.replacing(pathlib.Path("file")) as file:
    file.write(bytes(100_000))
    signal.raise_signal(signal.{name})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode < 0
    assert not list(tmp_path.iterdir())


def test_without_nameless_files_only_abandoned_drafts_are_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_DESCRIPTORS", tmp_path / "absent")
    abandoned, in_use, unrelated = (
        tmp_path / f".{name}.part" for name in ("a" * 32, "b" * 32, "c")
    )
    for draft in (abandoned, in_use, unrelated):
        draft.touch()
    for old in (abandoned, unrelated):
        os.utime(old, (0, 0))
    write(tmp_path / "file")
    assert {*tmp_path.iterdir()} == {in_use, unrelated, tmp_path / "file"}
