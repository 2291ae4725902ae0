"""Install bitmill as a newcomer would, from a wheel and from a git URL, and run the whole demo.

python bench/installs.py [FOLDER]

It takes the checkout's last commit. The environment, the caches and the temporary files all lie
in a folder with a space and an accent in its name, so Verilator is fetched and a bitstream is
built. That needs the network and about 8 GB. Given FOLDER again, it reuses what is there.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def check(folder):
    home = folder.resolve() / "my env é"
    places = {"XDG_CACHE_HOME": home / "mon cache", "TMPDIR": home / "tmp é"}
    for place in places.values():
        place.mkdir(parents=True, exist_ok=True)
    ours = ("BITMILL_", "PYTHONPATH", "YOWASP_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}

    def run(*command):
        done = subprocess.run(command, cwd=home, env=inherited | places, stdout=subprocess.PIPE)
        done.check_returncode()
        return done.stdout

    run(sys.executable, "-m", "venv", "venv")
    pip = home / "venv/bin/python", "-m", "pip", "--quiet"
    url = f"git+{CHECKOUT.as_uri()}"
    run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", url)
    run(*pip, "install", "-r", CHECKOUT / "requirements-light.txt")
    run(*pip, "install", "--no-deps", url)
    run(home / "venv/bin/bitmill", "export", "pretrained:lenet5-tbn", "--to", "aarch64-linux",
        "-o", "net.o", "--force")  # fmt: skip
    print(f"light: {int(run('du', '-sm', 'venv').split()[0])} MB", flush=True)
    for kind, source in ("wheel", max((home / "dist").glob("*.whl"))), ("git", url):
        run(*pip, "uninstall", "--yes", "bitmill")
        run(*pip, "install", source)
        cpu, wall = cpu_seconds(), time.perf_counter()
        demo = run(home / "venv/bin/bitmill", "demo", "-o", f"{kind} démo", "--json")
        report = json.loads(demo)
        assert report["bit_exact"] and (home / report["bitstream"]).stat().st_size
        left = [path.name for path in places["TMPDIR"].iterdir()]
        # torch keeps a cache there, whenever an optimizer is made.
        assert all(name.startswith("torchinductor_") for name in left), f"left behind: {left}"
        print(
            f"{kind}: {report['accuracy']:.1%} right, {report['fmax_mhz']:.1f} MHz post-route"
            f"{' (cached)' * report['cached']}; {cpu_seconds() - cpu:.0f} s of CPU, "
            f"{time.perf_counter() - wall:.0f} s in all",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
