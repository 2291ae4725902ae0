import pytest

from support import boards


@pytest.fixture(scope="session")
def icebreaker(tmp_path_factory):
    return boards.generate(tmp_path_factory.mktemp("icebreaker"))


@pytest.fixture(scope="session")
def colorlight(tmp_path_factory):
    """It has Ethernet and SDRAM."""
    return boards.with_memory(tmp_path_factory.mktemp("colorlight"), "colorlight-5a-75b")


@pytest.fixture
def virtual(icebreaker):
    with boards.quick(icebreaker) as board:
        yield board
