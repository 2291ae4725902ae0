"""Writing files so that an interruption loses nothing, and where caches live."""

import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from bitmill.errors import BitmillError
from bitmill.support import caches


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
        with scratch.open("rb") as written:
            os.fsync(written)  # or a crash could leave the new name on an empty file
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except Exception as error:
        if reason := _why_unwritten(error, scratch):
            raise BitmillError(f"cannot write '{path}': {reason}.") from error
        raise
    finally:
        scratch.unlink(missing_ok=True)


def _why_unwritten(error: BaseException | None, scratch: Path) -> str | None:
    """Find the system's reason. PyTorch hides it behind an error of its own, and NumPy drops it."""
    while error is not None and not isinstance(error, OSError | BitmillError):
        error = error.__context__
    if not isinstance(error, OSError) or error.filename not in (None, str(scratch)):
        return None
    return error.strerror or f"{error}. Check that the disk has room"


def write(path: str | Path, content: str | bytes) -> None:
    """Write a whole file atomically."""
    write_all({Path(path): content})


def write_all(contents: Mapping[Path, str | bytes], stale: Iterable[Path] = ()) -> None:
    """Write files that belong together. Nothing is replaced until all have been written.

    The `stale` files that are not among them are removed last.
    """
    with ExitStack() as stack:
        for path, content in contents.items():
            scratch = stack.enter_context(atomic(path))
            scratch.write_bytes(content.encode() if isinstance(content, str) else content)
    for path in set(stale) - set(contents):
        path.unlink(missing_ok=True)


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Keep other commands from reserving an output folder. It is made if need be.

    A folder that was made for the purpose is removed again if it stays empty.
    """
    _check_home(folder, folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BitmillError(
                f"another command is writing to '{folder}'. Wait for it, or choose another output."
            ) from None
        stack.callback(_remove_empty, made)
        yield


def _remove_empty(folders: Iterable[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def check_place(path: Path) -> None:
    """Refuse a path at which no file can be written."""
    if path.is_dir():
        raise BitmillError(f"cannot write '{path}': it is a folder. Name a file.")
    if path.exists() and not path.is_file():
        raise BitmillError(f"cannot write '{path}': it is a device or a pipe. Name a file.")
    _check_home(path, path.parent)


def _check_home(path: Path, folder: Path) -> None:
    home = next(parent for parent in (folder, *folder.parents, Path()) if parent.exists())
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
    """Return a folder in the user's cache, or under ``BITMILL_CACHE`` if that is set."""
    caches.limit()  # A bad setting is refused before any work is done.
    home = os.environ.get("BITMILL_CACHE") or platformdirs.user_cache_dir("bitmill")
    folder = Path(home, name).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


def keep(entry: Path, content: bytes) -> None:
    """Write an entry of a cache, with a checksum beside it. Older entries may make way."""
    caches.make_room(cache_folder(""), len(content))
    write_all({_checksum_file(entry): hashlib.sha256(content).digest(), entry: content})


def recall(entry: Path) -> bytes | None:
    """Read what `keep` wrote. An entry that is missing, cut or changed gives None."""
    try:
        content, checksum = entry.read_bytes(), _checksum_file(entry).read_bytes()
    except FileNotFoundError:
        return None
    with suppress(OSError):  # A cache may be read-only.
        os.utime(entry)  # Those that were used last are kept longest.
    return content if hashlib.sha256(content).digest() == checksum else None


def _checksum_file(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.sha256")
