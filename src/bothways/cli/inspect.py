"""bothways inspect"""

from typing import Annotated, Literal

from typer import Argument, Option, Typer

from bothways.cli import options

inspect = Typer(help="Look inside: how a text is laid out for a model.")


@inspect.command()
def layout(
    text: Annotated[
        str, Argument(help="[[Brackets]] mark what to predict; gaps with options make a tree.")
    ] = "The [[dog barked]] all night",
    kind: Annotated[
        Literal["causal", "anchored", "acgpt", "tree"] | None,
        Option(help="Default: anchored for a marked text, tree for one with gaps, else causal."),
    ] = None,
    model: Annotated[
        str | None, Option("--model", "-m", help="Use this model's tokens. Default: a token a word.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Draw who sees whom."""
    from rich.console import Console

    from bothways.analysis.layouts import describe_layout
    from bothways.cli.writers import json_line
    from bothways.report.layout import layout_picture

    description = describe_layout(text, kind, model)
    if as_json:
        print(json_line(description), end="")
    else:
        Console().print(layout_picture(description), soft_wrap=True)
