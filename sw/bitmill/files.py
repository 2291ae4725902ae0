"""Writing files so that an interruption loses nothing, and where caches live."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import platformdirs

from bitmill.errors import BitmillError


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds.

    A file that is replaced keeps its permissions, and a link keeps pointing to it.
    """
    check_place(Path(path))
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}{Path(path).suffix}")
    try:
        yield scratch
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        # A full disk names no file.
        if error.errno is None or error.filename not in (None, str(scratch)):
            raise
        raise BitmillError(f"cannot write '{path}': {error.strerror}.") from error
    finally:
        scratch.unlink(missing_ok=True)


def write(path: str | Path, content: str | bytes) -> None:
    """Write a whole file atomically."""
    write_all({Path(path): content})


def write_all(contents: Mapping[Path, str | bytes]) -> None:
    """Write files that belong together. None is replaced until all have been written."""
    with ExitStack() as stack:
        for path, content in contents.items():
            scratch = stack.enter_context(atomic(path))
            scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def check_place(path: Path) -> None:
    """Refuse a path at which no file can be written."""
    if path.is_dir():
        raise BitmillError(f"cannot write '{path}': it is a folder. Name a file.")
    if path.exists() and not path.is_file():
        raise BitmillError(f"cannot write '{path}': it is a device or a pipe. Name a file.")
    home = next(parent for parent in (*path.parents, Path()) if parent.exists())
    if not home.is_dir():
        raise BitmillError(f"cannot write '{path}': '{home}' is a file, not a folder.")
    if not os.access(home, os.W_OK):
        raise BitmillError(f"cannot write '{path}': you may not write in '{home}'.")


def refuse_overwrite(*paths: Path, force: bool) -> None:
    """Stop before any work is done if it would replace one of these files, or could not."""
    for path in paths:
        check_place(path)
        if path.exists() and not force:
            raise BitmillError(f"'{path}' already exists. Choose another output, or pass --force.")


def cache_folder(name: str) -> Path:
    """A folder in the user's cache, or under ``BITMILL_CACHE`` if that is set."""
    home = os.environ.get("BITMILL_CACHE") or platformdirs.user_cache_dir("bitmill")
    folder = Path(home, name).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()
