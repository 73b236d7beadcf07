"""The code blocks of the README and the manual."""

import re
from typing import NamedTuple

from tests.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


BLOCKS = [
    Block(page.name, text.count("\n", 0, found.start()) + 1, found[1], found[2])
    for page in PAGES
    for text in [page.read_text()]
    for found in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
]


def block_with(page, text):
    (block,) = (block for block in BLOCKS if block.page == page and text in block.code)
    return block
