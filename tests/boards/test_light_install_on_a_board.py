import numpy as np

from bitmill import golden
from support import boards, light


def test_a_light_install_runs_a_model_on_a_board(icebreaker, virtual, tmp_path):
    model, x = boards.two_layers()
    model.save(tmp_path / "net.bml")
    np.save(tmp_path / "x.npy", x)
    board = "--on", "board", "--design", icebreaker.folder, "--port", virtual.port
    result = light.run(
        "run", tmp_path / "net.bml", tmp_path / "x.npy", *board, "-o", tmp_path / "y.npy"
    )
    assert result.returncode == 0, result.stderr
    assert np.array_equal(np.load(tmp_path / "y.npy"), golden.Engine(model)(x))
