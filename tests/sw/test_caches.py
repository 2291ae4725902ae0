import os

import pytest

from bitmill import BitmillError
from bitmill.support import files


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BITMILL_CACHE", str(tmp_path))
    monkeypatch.setenv("BITMILL_CACHE_MB", "0.0035")
    return tmp_path


def keep(kind, name, when=None):
    """An entry of 1,000 bytes, three of which fit."""
    entry = files.cache_folder(kind) / name.replace("#", name[0] * 23)
    files.keep(entry, bytes(1000))
    for path in entry.parent.glob(f"{entry.name}*") if when else ():
        os.utime(path, (when, when))
    return entry


def test_the_entries_that_were_used_longest_ago_make_way(home):
    kinds = ("cpu", "a#"), ("runtimes", "b#/verilated.o"), ("verilog", "c#.v")
    a, b, c = (keep(*kind, when=number) for number, kind in enumerate(kinds, 1))
    assert files.recall(a)
    d = keep("bitstreams", "d#.bits")
    assert [files.recall(entry) is not None for entry in (a, b, c, d)] == [True, False, True, True]
    assert not list(b.parent.iterdir())


def test_data_tools_a_running_simulator_and_other_files_stay(home, monkeypatch):
    monkeypatch.setenv("BITMILL_CACHE_MB", "0")
    kept = [keep("data", "a#", 1), keep("tools", "b#", 1), keep("verilog", "mine.v", 1)]
    kept.append(keep("simulators", "c#"))
    idle = keep("simulators", "d#", 1)
    kept.append(keep("cpu", "e#"))
    assert all(path.exists() for path in kept) and not idle.exists()


def test_a_limit_that_is_no_number_is_named(home, monkeypatch):
    monkeypatch.setenv("BITMILL_CACHE_MB", "2G")
    with pytest.raises(BitmillError, match="BITMILL_CACHE_MB is '2G'"):
        files.cache_folder("cpu")
