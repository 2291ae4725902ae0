"""Seeded random models against golden, on every instruction set, between unreadable pages.

python bench/cpu/random_models.py [--models 2000] [--instruction-sets NAME ...]

It needs what the tests need: gcc, the Arm cross compilers and qemu-user. A run that is stopped
carries on where it was, unless the code has changed since. Exits 1 if any model differs.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import pytest

from bitmill.support import files

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from support import fenced, kernel_cases  # noqa: E402

AT_ONCE = 100


def progress_file():
    folders = "sw/bitmill/cpu", "tests/support"
    sources = sorted(file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    version = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    return files.cache_folder("bench") / f"random-models-{version}.json"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=2000)
    parser.add_argument("--instruction-sets", nargs="+", choices=fenced.TARGETS)
    options, path = parser.parse_args(), progress_file()
    names = options.instruction_sets or list(fenced.TARGETS)
    done = json.loads(path.read_text()) if path.exists() else {}
    failed = False
    for start in range(0, options.models, AT_ONCE):
        seeds, trials = range(start, min(start + AT_ONCE, options.models)), []
        for name in list(names):
            key = f"{name}, seeds {seeds[0]} to {seeds[-1]}"
            if key not in done:
                trials = trials or [fenced.Trial(*kernel_cases.random_model(k), k) for k in seeds]
                try:
                    with tempfile.TemporaryDirectory() as folder:
                        done[key] = fenced.failures(trials, name, Path(folder))
                except pytest.skip.Exception as reason:
                    print(f"{name} is left out: {reason}.")
                    names.remove(name)
                    continue
                files.write(path, json.dumps(done).encode())
            print(f"{key}: {'; '.join(done[key]) or 'all equal'}", flush=True)
            failed |= bool(done[key])
    verdict = "Some differ from golden." if failed else "None differs from golden."
    print(f"{options.models} models on each of {', '.join(names)}. {verdict}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
