import pytest

from bitmill import BitmillError, files


def test_a_failed_write_names_the_users_path_and_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(BitmillError, match=r"cannot write '.*taken': Is a directory"):
        files.write(tmp_path / "taken", b"new")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.bml"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), files.atomic(path) as scratch:
        scratch.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [(path.name, b"old")]
