import pytest

import bitmill_sim
from support import boards


@pytest.fixture(scope="session")
def icebreaker(tmp_path_factory):
    return boards.generate(tmp_path_factory.mktemp("icebreaker"))


@pytest.fixture
def virtual(icebreaker):
    with bitmill_sim.VirtualBoard(icebreaker.folder) as board:
        yield board
