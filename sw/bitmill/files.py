"""Writing files so that an interruption loses nothing, and where caches live."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from bitmill.errors import BitmillError


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        if error.filename != str(scratch):
            raise
        raise BitmillError(f"cannot write '{path}': {error.strerror}.") from error
    finally:
        scratch.unlink(missing_ok=True)


def write(path: str | Path, content: str | bytes) -> None:
    """Write a whole file atomically."""
    with atomic(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def refuse_overwrite(*paths: Path, force: bool) -> None:
    """Stop before any work is done if it would replace one of `paths`."""
    for path in paths:
        if path.exists() and not force:
            raise BitmillError(f"'{path}' already exists. Choose another output, or pass --force.")


def cache_folder(name: str) -> Path:
    """A folder in the user's cache, or under ``BITMILL_CACHE`` if that is set."""
    folder = Path(os.environ.get("BITMILL_CACHE") or platformdirs.user_cache_dir("bitmill"), name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()
