import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["model.md", "data.md", "detection.md"])
def test_the_pages_example_holds(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(example, {})
