"""Rendering the jinja2 macros in `templates/`. Their pages have no scripts, and fetch nothing."""

import json
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from bothways.report.text import figure, visible


def _shown(value: object) -> object:
    """Autoescaping makes markup harmless. This does the same for control characters."""
    return visible(value, keep="\t\n\r") if type(value) is str else value


ENVIRONMENT = Environment(
    loader=PackageLoader("bothways.report"),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
ENVIRONMENT.filters["figure"] = figure


def render(macro: str, *arguments: object, template: str = "results.html") -> Markup:
    return Markup(getattr(ENVIRONMENT.get_template(template).module, macro)(*arguments))


# The text of an export's model card.


def model_card(facts: Mapping[str, Any]) -> str:
    markdown = ENVIRONMENT.overlay(autoescape=False, keep_trailing_newline=True)
    return markdown.get_template("card.md").render(facts, literal=_literal, code=_code)


def _literal(value: Any) -> str:
    """As Python, in a block of code that it cannot end."""
    return (json.dumps(value) if isinstance(value, str) else repr(value)).replace("`", "\\x60")


def _code(value: Any) -> str:
    """As code within a line or a table's cell, which it cannot end either."""
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
    return "`" + visible(text).replace("`", "'").replace("|", "\\|") + "`"
