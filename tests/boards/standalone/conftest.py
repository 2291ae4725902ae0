import pytest

import bitmill_boards
from support.boards import with_memory
from support.standalone import ARRAY, classifier


@pytest.fixture(scope="session")
def with_camera(tmp_path_factory):
    folder = tmp_path_factory.mktemp("camera") / "mon désign"
    return bitmill_boards.generate_standalone(
        folder, "icebreaker", classifier(), ARRAY, camera="40x30:rgb565"
    )


@pytest.fixture(scope="session")
def with_uart(tmp_path_factory):
    """It keeps the SDRAM of an older design."""
    older = with_memory(tmp_path_factory.mktemp("older"), "ulx3s-85f").folder
    return bitmill_boards.generate_standalone(
        tmp_path_factory.mktemp("uart"), "ulx3s-85f", classifier(), ARRAY, older=older
    )
