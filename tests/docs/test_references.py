"""The manual's references and links, against the code and each other."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import bitmill
import reference
from bitmill.nn import Method
from bitmill.train import Recipe, presets
from support.classifiers import colour_folder, tinted
from support.onnx_graphs import Graph

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


@pytest.mark.parametrize("name", reference.PAGES)
def test_generated_pages_are_up_to_date(name):
    assert (DOCS / name).read_text("utf-8") == reference.PAGES[name](), "run `make docs`"


def test_reports_have_the_keys_that_help_lists(command, target, tmp_path, monkeypatch):
    """test_demo.py has those of `demo` and `build`, and test_deploy.py those that need a board."""
    monkeypatch.chdir(tmp_path)
    g = Graph(3, 4, 6)
    g("MatMul", g("Flatten", g.quant("x", scale=1 / 64, bits=8)), g.weights(72, 3))
    g.save(tmp_path / "net.onnx")
    colour_folder(tmp_path / "colours")
    np.save("x.npy", tinted([0]))
    for name, *arguments in (
        ["import", "net.onnx", "-o", "net.bml", "--pixel-scale", "1/255"],
        ["export", "net.bml", "--to", "qonnx", "-o", "again.onnx"],
        ["inspect", "net.bml"],
        ["run", "net.bml", "x.npy"],
        ["eval", "net.bml", "--data", "colours"],
        ["train", "mlp", "--data", "colours", "--epochs", 1, "-o", "run"],
        ["generate", "--for", "net.bml", "--array", "1x2x16", "-o", "design"],
        ["compile", *target, "-o", "streams"],
        ["simulate", *target],
        ["boards"],
        ["doctor"],
    ):
        report = json.loads(command(name, *arguments, "--json").out)
        assert report.keys() == set(reference.json_keys(name)), name


def test_pages_list_every_setting_and_target():
    training, cpu = ((DOCS / name).read_text("utf-8") for name in ("training.md", "cpu.md"))
    names = *Recipe.model_fields, *Method.model_fields.keys() - {"name"}, *presets()
    assert not [
        name for name in (*names, *bitmill.zoo.ARCHITECTURES) if f"`{name}`" not in training
    ]
    assert not [target for target in bitmill.cpu.TARGETS if f"`{target}`" not in cpu]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_leads_to_every_page():
    for page in ROOT / "README.md", *DOCS.glob("*.md"):
        links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8"))
        for path, anchor in links:
            there = page.parent / path if path else page
            assert there.exists() and (not anchor or anchor in anchors(there)), (page, path, anchor)
    readme = (ROOT / "README.md").read_text("utf-8")
    assert not [page for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme]
