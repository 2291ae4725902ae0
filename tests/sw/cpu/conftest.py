import pytest

from bitmill import cpu


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "cpu"


@pytest.fixture(params=cpu.supported())
def instruction_set(request):
    """Each that this processor runs. The export tests run NEON under qemu."""
    return request.param
