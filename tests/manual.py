"""The README and the pages in docs/, read as Markdown: their examples, links, anchors and inline code."""

import pkgutil
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
CONTRIBUTOR_PAGES = [
    f"docs/{name}.md" for name in ("architecture", "walk-through", "adding-a-model", "development")
]


@dataclass(frozen=True)
class Example:
    """One shell command, or one whole code block in another language."""

    page: str
    line: int
    language: str
    code: str
    shown_output: str | None = None  # A text or JSON block that directly follows a command is its output.

    def __str__(self):
        return f"{self.page}:{self.line}"


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def _inline(page, kind):
    return [child for token in _tokens(page) for child in token.children or () if child.type == kind]


def examples(page):
    """The page's examples. Blocks of plain text, such as diagrams, are not among them."""
    found, tokens = [], _tokens(page)
    for index, token in enumerate(tokens):
        if token.type != "fence" or token.info in ("", "text") or _is_output(tokens, index):
            continue
        first_line = token.map[0] + 2
        if token.info != "sh":
            found.append(Example(page, first_line, token.info, token.content))
            continue
        output = tokens[index + 1].content if _is_output(tokens, index + 1) else None
        commands = list(re.finditer(r"^[^#\n](?:\\\n|.)*", token.content, re.MULTILINE))
        for command in commands:
            line = first_line + token.content.count("\n", 0, command.start())
            code = re.sub(r"\s*\\\n\s*", " ", command[0]).partition("  #")[0].strip()
            found.append(Example(page, line, "sh", code, output if command is commands[-1] else None))
    return found


def _is_output(tokens, index):
    if not 0 < index < len(tokens):
        return False
    return tokens[index - 1].info == "sh" and tokens[index].info in ("text", "json")


def links(page):
    """The targets of the page's links and images."""
    targets = [link.attrs["href"] for link in _inline(page, "link_open")]
    return targets + [image.attrs["src"] for image in _inline(page, "image")]


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    tokens = _tokens(page)
    titles = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(child.content for child in title.children) for title in titles]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def code_spans(page):
    """Everything that the page's prose and tables put between backticks."""
    return [span.content for span in _inline(page, "code_inline")]


def table_row(page, start):
    """The code spans of the one table row whose first cell begins with `start`, without that cell."""
    lines = (ROOT / page).read_text(encoding="utf-8").splitlines()
    [row] = [line for line in lines if line.startswith(f"| {start}")]
    return re.findall(r"`([^`]+)`", row.split("|", 2)[2])


def first_column(page, title):
    """The code spans in the first column of every table whose first column has this title."""
    text = (ROOT / page).read_text(encoding="utf-8")
    tables = re.findall(rf"(?m)^\| {title} \|.*\n((?:\|.*\n)+)", text)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return [span for cell in cells for span in re.findall(r"`([^`]+)`", cell)]


@cache
def source_text(*folders):
    """The code in `folders`, less the tests of the manual, which would vouch for any name that they quote."""
    paths = [path for folder in folders or ["src/stapes"] for path in (ROOT / folder).rglob("*.py")]
    paths = [path for path in paths if ".peers" not in path.parts]  # the engines of `make bench`
    return "\n".join(
        path.read_text(encoding="utf-8") for path in paths if not path.name.startswith("test_doc")
    )


def variables_in(text):
    return set(re.findall(r"\b(?:STAPES|VLLM)_[A-Z_]+", text))


def make_targets():
    return re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
