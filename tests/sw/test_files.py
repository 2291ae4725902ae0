import errno
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

from bitmill import BitmillError
from bitmill.support import files


def test_a_failed_write_names_the_users_path_and_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(BitmillError, match=r"cannot write '.*taken': it is a folder"):
        files.write(tmp_path / "taken", b"new")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.bml"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), files.atomic(path) as scratch:
        scratch.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [(path.name, b"old")]


def test_a_replaced_file_keeps_its_permissions_and_its_link(tmp_path):
    private, link = tmp_path / "private.bml", tmp_path / "latest.bml"
    private.write_bytes(b"old")
    private.chmod(0o600)
    link.symlink_to(private)
    files.write(link, b"new")
    assert link.is_symlink() and private.read_bytes() == b"new"
    assert private.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_not_replaced_even_with_force(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BitmillError, match="a device or a pipe"):
        files.refuse_overwrite(tmp_path / "pipe", force=True)
    with pytest.raises(BitmillError, match="a device or a pipe"):
        files.write(tmp_path / "pipe", b"new")
    assert (tmp_path / "pipe").is_fifo()


def test_files_that_belong_together_are_all_old_if_one_fails(tmp_path, monkeypatch):
    paths = [tmp_path / "net.o", tmp_path / "net.h"]
    files.write_all(dict.fromkeys(paths, b"old"))
    write_bytes = Path.write_bytes

    def nearly_full(path, content):
        if path.suffix == ".h":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", nearly_full)
    with pytest.raises(BitmillError, match=r"cannot write '.*net.h': No space"):
        files.write_all(dict.fromkeys(paths, b"new"))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old", b"old"]


@pytest.mark.parametrize("name", ["y.npy", "y.pt"])
def test_libraries_that_hide_a_full_disk(tmp_path, name):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(BitmillError, match=f"cannot write '.*{name}'"):
        with files.atomic(tmp_path / name) as scratch, scratch.open("wb") as file:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
            try:
                x = torch.zeros(1 << 19)
                np.save(file, x.numpy()) if name == "y.npy" else torch.save(x, file)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(tmp_path.iterdir())


def test_a_changed_cache_entry_is_not_recalled(tmp_path):
    entry = tmp_path / "entry.v"
    assert files.recall(entry) is None
    files.keep(entry, b"whole")
    assert files.recall(entry) == b"whole"
    entry.write_bytes(b"who")
    assert files.recall(entry) is None


def test_a_reserved_folder_excludes_others_and_goes_if_it_stays_empty(tmp_path):
    folder = tmp_path / "a" / "b"
    with files.reserved(folder):
        with pytest.raises(BitmillError, match="another command"), files.reserved(folder):
            pass
        assert folder.is_dir()
    assert not any(tmp_path.iterdir())
