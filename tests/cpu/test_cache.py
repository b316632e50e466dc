"""The disk cache, with made-up payloads."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from keen_attn.runtime import cache

NAME = "build/entry.o"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEN_ATTN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(script):
    command = [sys.executable, "-c", f"from keen_attn.runtime import cache\n{script}"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_directory(monkeypatch, tmp_path, folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == folder
    monkeypatch.setenv("KEEN_ATTN_CACHE_DIR", "")
    assert cache.directory() == tmp_path / "keen-attn"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.directory() == Path.home() / ".cache" / "keen-attn"


def test_an_entry_is_made_once():
    assert cache.fetch(NAME, lambda: b"first") == b"first"
    assert cache.fetch(NAME, lambda: b"second") == b"first"
    assert cache.fetch("build/other.o", lambda: b"other") == b"other"


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b"X" + b[1:], lambda b: b + b"\0", lambda b: bytes(len(b))],
    ids=["empty", "cut", "changed", "longer", "zeros"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    cache.fetch(NAME, lambda: b"first")
    (folder / NAME).write_bytes(damage((folder / NAME).read_bytes()))
    assert cache.fetch(NAME, lambda: b"second") == b"second"
    assert cache.fetch(NAME, lambda: b"third") == b"second"


def test_an_entry_under_another_name_is_refused(folder):
    cache.fetch(NAME, lambda: b"first")
    (folder / NAME).rename(folder / "build/other.o")
    assert cache.fetch("build/other.o", lambda: b"other") == b"other"


def test_a_failed_or_unwanted_result_is_not_stored():
    def fail():
        raise OSError("from the compiler")

    with pytest.raises(OSError, match="from the compiler"):
        cache.fetch(NAME, fail)
    assert cache.fetch(NAME, lambda: b"first", keep=lambda: False) == b"first"
    assert cache.fetch(NAME, lambda: b"second") == b"second"


def test_a_read_only_folder_serves_hits_and_warns_once(folder, monkeypatch, caplog):
    cache.fetch(NAME, lambda: b"first")

    # Permission bits do not stop root, so refuse as a read-only mount does.
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        for owner, name in [(os, "open"), (Path, "mkdir"), (Path, "write_bytes"), (Path, "unlink")]:
            patch.setattr(owner, name, refuse)
        results = [cache.fetch(name, lambda: b"new") for name in (NAME, "build/a.o", "newer/b.o")]
    assert results == [b"first", b"new", b"new"]
    [message] = caplog.messages
    assert str(folder) in message and "Read-only" in message and "KEEN_ATTN_CACHE_DIR" in message


def test_a_file_in_place_of_the_folder(folder, caplog):
    folder.write_text("")
    assert cache.fetch(NAME, lambda: b"first") == b"first"
    assert "cannot write" in caplog.text


def test_a_file_system_without_locks_still_caches(monkeypatch):
    def refuse(path):
        raise NotImplementedError

    monkeypatch.setattr(cache, "FileLock", refuse)
    cache.fetch(NAME, lambda: b"first")
    assert cache.fetch(NAME, lambda: b"second") == b"first"


def test_a_killed_writer_leaves_no_lock_and_no_entry(folder):
    script = f"""
cache.os.replace = lambda *paths: (print("written", flush=True), input())
cache.fetch({NAME!r}, lambda: b"first")
"""
    with start(script) as writer:
        assert writer.stdout.readline() == "written\n"
        writer.kill()
    assert list(folder.rglob("*.part"))
    assert cache.fetch(NAME, lambda: b"second") == b"second"
    assert not list(folder.rglob("*.part"))


def test_eight_processes_make_an_entry_once():
    # Each reports its first miss and waits, so that all eight go for the lock together.
    script = f"""
read = cache._read
def first_read(path):
    cache._read = read
    print(read(path), flush=True)
    input()
cache._read = first_read
print(cache.fetch({NAME!r}, lambda: print("made") or b"payload"))
"""
    processes = [start(script) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["None\n"] * 8
    for process in processes:
        print(file=process.stdin, flush=True)
    lines = [line for process in processes for line in process.communicate()[0].splitlines()]
    assert sorted(lines) == ["b'payload'"] * 8 + ["made"]
