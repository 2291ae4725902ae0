"""The size limit of the cache. Only what bitmill can make again is ever removed."""

import os
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bitmill.errors import BitmillError

_DEFAULT_MB = 2000
_REMADE = ("bitstreams", "cpu", "netlists", "runtimes", "simulators", "verilog")
_KEY = re.compile("[0-9a-f]{24,}")
_SIMULATION_SECONDS = 3600


def limit() -> float:
    """Return the most bytes that the cache keeps of generated code, simulators and bitstreams."""
    text = os.environ.get("BITMILL_CACHE_MB") or str(_DEFAULT_MB)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise BitmillError(f"BITMILL_CACHE_MB is '{text}'. Set it to a number, such as 500.")
    return float(text) * 1e6


def make_room(home: Path, size: int) -> None:
    """Remove the entries that were used longest ago, until `size` more bytes fit the limit."""
    most = limit()
    # Listing a large cache is slow, so it is done about once for each hundredth that is written.
    if random.Random().random() * most > 100 * size:
        return
    entries = defaultdict(list)
    for key, path, status in _files(home):
        entries[key].append((path, status))
    used = {key: max(status.st_mtime for _, status in files) for key, files in entries.items()}
    total = size + sum(status.st_size for files in entries.values() for _, status in files)
    for key in sorted(entries, key=used.__getitem__):
        if total <= most:
            break
        # A running engine starts its simulator again for each batch.
        if key[0] != "simulators" or used[key] < time.time() - _SIMULATION_SECONDS:
            for path, status in entries[key]:
                path.unlink(missing_ok=True)
                total -= status.st_size


def _files(home: Path) -> Iterator[tuple[tuple[str, str], Path, os.stat_result]]:
    """Yield each file whose name, or whose folder's, is a hash; with its kind and that hash."""
    for kind in _REMADE:
        for top in (home / kind).glob("*"):
            if key := _KEY.fullmatch(top.name.partition(".")[0]):
                for path in top.glob("[!.]*") if top.is_dir() else [top]:
                    with suppress(FileNotFoundError):  # Another command may be making room too.
                        if path.suffix != ".lock":
                            yield (kind, key[0]), path, path.stat()
