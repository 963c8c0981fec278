"""A cache that cannot be written gets one warning."""

import errno
import os
from pathlib import Path

import pytest

from convopt.codegen.object_cache import write_cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("convopt.support.cache._first_warning", iter([True]))
    monkeypatch.setenv("CONVOPT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def refuse_replacing(monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path, "replace", refuse)


def test_a_full_disk_is_reported_once(folder, monkeypatch, caplog):
    refuse_replacing(monkeypatch, errno.ENOSPC)
    for symbol in ("convopt_first", "convopt_second"):
        write_cached("objects", symbol, b"code")
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("convopt", "WARNING")
    assert f"{folder} (No space left on device)" in record.getMessage()


def test_a_folder_that_cannot_be_made_is_reported(folder, caplog):
    folder.touch()
    write_cached("objects", "convopt_symbol", b"code")
    (record,) = caplog.records
    assert str(folder) in record.getMessage()


def test_losing_a_race_to_another_process_is_not_reported(monkeypatch, caplog):
    write_cached("objects", "convopt_symbol", b"code")
    refuse_replacing(monkeypatch, errno.EACCES)
    write_cached("objects", "convopt_symbol", b"code")
    assert not caplog.records
