import runpy
import sys
from pathlib import Path

from PIL import Image

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_unet_draws_its_masks(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["unet_mask.py", str(tmp_path / "masks.png")])
    assert runpy.run_path(str(EXAMPLES / "unet_mask.py"))["overlap"] > 0.85
    assert Image.open(tmp_path / "masks.png").height > 64


def test_the_pretrained_resnet_names_a_photograph(photos, monkeypatch, capsys):
    photo = photos / "n01882714_koala.JPEG"
    monkeypatch.setattr(sys, "argv", ["name_a_photo.py", str(photo)])
    runpy.run_path(str(EXAMPLES / "name_a_photo.py"))
    assert "cpu:       koala" in capsys.readouterr().out
