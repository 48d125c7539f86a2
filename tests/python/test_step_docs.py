"""The examples in the pages about a step run, and their assertions hold."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["step.md", "speculation.md"])
def test_examples(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})
