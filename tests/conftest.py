import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def reference_data():
    """The folder of real data sets and third-party models."""
    if "BITMILL_DATA" not in os.environ:
        pytest.skip("BITMILL_DATA is not set")
    return Path(os.environ["BITMILL_DATA"])


@pytest.fixture
def command(monkeypatch, capfd):
    """Run `bitmill ARGUMENTS` in this process; returns its `code`, `out` and `err`."""
    from bitmill_cli.main import main

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["bitmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(code=exit_.value.code, out=out, err=err)

    return run
