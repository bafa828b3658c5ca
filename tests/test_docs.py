"""The docs' links lead somewhere, and their commands are ones that the command line takes."""

import re
import shlex
from pathlib import Path

import command_reference
import pytest

from bothways.methods.registry import built_in_methods

HOME = Path(__file__).parents[1]
PAGES = [HOME / "README.md", HOME / "benchmarks/README.md", *sorted((HOME / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(HOME).as_posix())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@each_page
def test_commands(page):
    known = dict(command_reference.commands())
    blocks = re.findall(r"(?s)```(?:sh|console)\n(.*?)```", page.read_text(encoding="utf-8"))
    for line in re.findall(r"(?m)(?:^|\$ |\| |-m )bothways (?:--plugin \S+ )?(.*)", "".join(blocks)):
        words = shlex.split(line, comments=True)
        name = " ".join(words[: 1 + (words[0] == "inspect")])
        assert known[name].make_context(name, words[len(name.split()) :]).command is known[name]


def test_the_command_reference_is_current():
    assert command_reference.PAGE.read_text(encoding="utf-8") == command_reference.page()


@pytest.mark.parametrize("kind", built_in_methods(), ids=lambda kind: kind.name)
def test_a_methods_page_names_each_of_its_settings(kind):
    page = (HOME / f"docs/methods/{kind.name}.md").read_text(encoding="utf-8").replace("-", "_")
    borrowed = {"shift", "complementary", "least_masked", "most_masked", "end_fill", "block_size"}
    own = set(kind.setting_names()) - (borrowed if kind.needs_graphs else set())
    assert {name for name in own if not re.search(rf"`(__)?{name}`", page)} == set()
