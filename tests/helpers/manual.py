"""The examples in the README and the manual."""

import re

from harness import REPO

# "README" is the project's. The manual's index has the same name, and no examples.
PAGES = {path.stem: path for path in [*sorted((REPO / "docs").glob("*.md")), REPO / "README.md"]}


def blocks(page):
    """Each fenced block's language and text. One that shows the wire has the language "wire"."""
    found = re.findall(r"^```(\w*)\n(.*?)^```$", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [("wire" if text.startswith("> {") else language, text) for language, text in found]


def examples(*languages):
    """Each page's name, with each of its blocks in one of these languages."""
    return [(page, text) for page in PAGES for language, text in blocks(page) if language in languages]


def example(page, mark):
    """The one block of that page which holds `mark`."""
    (text,) = (text for _, text in blocks(page) if mark in text)
    return text
