"""Running the command as a light install does: with no package but those that it brings."""

import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_LINES = (Path(__file__).parents[2] / "requirements-light.txt").read_text().splitlines()
REQUIREMENTS = [Requirement(line) for line in _LINES if not line.startswith("#")]

# None in sys.modules makes an import fail as that of an absent package does.
_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
from bitmill_cli.main import main
main()
"""


@cache
def _absent_modules():
    installed, wanted = {"bitmill"}, list(REQUIREMENTS)
    while wanted:
        needed = wanted.pop()
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            installed.add(canonicalize_name(needed.name))
            wanted += map(Requirement, metadata.requires(needed.name) or ())
    return " ".join(
        module
        for module, homes in metadata.packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, homes))
        and module not in sys.stdlib_module_names
    )


def run(*arguments):
    command = [sys.executable, "-c", _SCRIPT, _absent_modules(), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)
