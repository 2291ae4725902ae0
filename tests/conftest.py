import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture(scope="session")
def reference_data():
    """The folder of real data sets and third-party models."""
    if "BITMILL_DATA" not in os.environ:
        pytest.skip("BITMILL_DATA is not set")
    return Path(os.environ["BITMILL_DATA"])


@pytest.fixture(scope="session")
def photos(reference_data):
    """A folder of photographs, given only where timm can get its pretrained ResNet-18."""
    if not (reference_data / "photos").is_dir():
        pytest.skip("BITMILL_DATA has no photographs")
    pytest.importorskip("timm")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    return reference_data / "photos"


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


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """Two models, inputs, and the lean design, on a path that tools may stumble over."""
    import bitmill_hw
    from support import designs

    home = tmp_path_factory.mktemp("mes réseaux")
    model, x = designs.chain()
    sums = designs.extreme_sums(*designs.FULLEST)[0]
    model.save(home / "net.bml")
    sums.save(home / "sums.bml")
    np.save(home / "x.npy", x)
    bitmill_hw.generate(home / "l'accélérateur", [model, sums], designs.LEAN_ARRAY)
    return home


@pytest.fixture
def target(home):
    return home / "net.bml", "--design", home / "l'accélérateur"
