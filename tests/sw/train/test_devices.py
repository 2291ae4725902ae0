import pytest
import torch

from bitmill import BitmillError
from bitmill.train import fit


@pytest.fixture(params=["The NVIDIA driver on your system is too old", "no kernel image"])
def fault(request, monkeypatch):
    """A GPU that torch lists, and whose first use fails."""
    if torch.cuda.is_available():
        pytest.skip("this GPU works")

    def fail():
        raise RuntimeError(f"{request.param}\nAdvice on debugging.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)
    return request.param


def test_an_unusable_gpu_gives_way_to_the_cpu(fault, caplog):
    assert fit("mlp", "digits", method="float", epochs=1, progress=False).accuracy > 0.8
    assert f"Training on the CPU, because torch cannot use the GPU: {fault}." in caplog.messages


def test_an_unusable_gpu_that_was_asked_for_is_explained(fault):
    with pytest.raises(BitmillError, match=f"{fault}. Use --device cpu"):
        fit("mlp", "digits", device="cuda")
