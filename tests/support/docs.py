"""Extracts the Python blocks of Markdown pages."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]

_PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


class PythonBlock(NamedTuple):
    line_number: int
    code: str


def list_doc_pages(root=ROOT):
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def find_python_blocks(page):
    text = page.read_text()
    return [
        PythonBlock(line_number=text.count("\n", 0, match.start()) + 1, code=textwrap.dedent(match[2]))
        for match in _PYTHON_BLOCK.finditer(text)
    ]


def collect_python_blocks(root=ROOT):
    """Return one Markdown document with the Python blocks of the README and the docs under `root`."""
    return "\n".join(
        f"## {page.relative_to(root)}, line {block.line_number}\n\n```python\n{block.code}```\n"
        for page in list_doc_pages(root)
        for block in find_python_blocks(page)
    )
