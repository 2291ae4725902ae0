"""What the tests of the core in a SoC share."""

import subprocess

from bitmill_sim import verilator


def lint(*paths):
    """What Verilator complains of, with its default settings."""
    command = ["verilator", "--lint-only", *paths]
    done = subprocess.run(command, env=verilator.environment(), capture_output=True, text=True)
    return done.stderr if done.returncode or "%" in done.stderr else ""
