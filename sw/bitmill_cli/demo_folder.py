"""The demo's folder, in which it may replace only what it wrote itself."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bitmill.support import files

_LIST = ".bitmill-demo"


@contextmanager
def claimed(folder: Path, outputs: Sequence[Path], force: bool) -> Iterator[None]:
    """Refuse files at or below `outputs` that an earlier demo did not leave so, and list ours."""
    listed = folder / _LIST
    ours = listed.read_text(errors="replace").split() if listed.is_file() else []
    before = _digests(outputs)
    theirs = {path: digest for path, digest in before.items() if digest not in ours}
    files.refuse_overwrite(*theirs, force=force)
    files.check_place(listed)
    try:
        yield
    finally:
        written = (x for path, x in _digests(outputs).items() if theirs.get(path) != x)
        files.write(listed, "".join(f"{digest}\n" for digest in written))


def _digests(outputs: Sequence[Path]) -> dict[Path, str]:
    paths = (path for output in outputs for path in (output, *sorted(output.glob("*"))))
    return {
        path: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
        if path.is_file() and not path.name.startswith(".")
    }
