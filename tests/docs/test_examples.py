"""The manual's examples: each page's blocks run in order, in a folder of the reader's own files.

A block after ``<!-- not run: why -->`` is only parsed, as are commands that build or need a board.
"""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import reference
from bitmill.train import recipe
from support.classifiers import channel_sums, colour_folder, save_image, tinted

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their examples train for hours, build bitstreams or drive a board.
ONLY_PARSED = {"accuracy.md", "boards.md", "performance.md"}
NEEDS_HARDWARE = re.compile(r"^bitmill (build|virtual-board|.* --port) .*", re.MULTILINE)


def blocks(page):
    """Each block's language and text, and whether it is to be run."""
    pattern = r"(<!-- not run: [^\n]+ -->\n)?```(sh|python|toml)\n(.*?)```"
    for marked, language, text in re.findall(pattern, page.read_text("utf-8"), re.DOTALL):
        yield language, text, not marked and page.name not in ONLY_PARSED


def pages(keep):
    chosen = [page for page in PAGES if any(map(keep, blocks(page)))]
    return pytest.mark.parametrize("page", chosen, ids=[page.name for page in chosen])


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    channel_sums(classes=("cat", "dog", "fish")).save("net.bml")
    colour_folder(tmp_path / "pets", ("cat", "dog", "fish"), each=10, size=(30, 40))
    for name in "one.png", "photo.jpg", "photos/a.png", "photos/b.png":
        save_image(tmp_path / name, tinted([1], (30, 40))[0])
    np.save("batch.npy", tinted([0, 2]))


@pages(lambda block: block[2])
def test_examples_run(page, readers_files):
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, text, runs in blocks(page):
        if runs and language == "python":
            exec(text, {})
        elif runs and language == "toml":
            Path("recipe.toml").write_text(text)
            assert recipe.read("recipe.toml")
        elif runs:
            script = NEEDS_HARDWARE.sub("", text)
            subprocess.run(["bash", "-exc", script], env=os.environ | {"PATH": search}, check=True)


@pages(lambda block: block[0] != "toml")
def test_examples_name_real_commands_options_and_files(page):
    for language, text, _ in blocks(page):
        if language == "python":
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Attribute) and ast.unparse(node).startswith("bitmill"):
                    reference.resolve(ast.unparse(node).partition("(")[0])
        for line in text.replace("\\\n", "").splitlines() if language == "sh" else ():
            words = shlex.split(line, comments=True)
            for word in words:
                if word.startswith(("bench/", "examples/")):
                    assert (ROOT / word).exists()
            if "bitmill" in words:
                name, *arguments = words[words.index("bitmill") + 1 :]
                reference.commands()[name].make_context(name, arguments)
