"""docs/commands.md, from the command line's own definitions. Run this file to rewrite it."""

from collections import defaultdict
from pathlib import Path

import typer

from bothways.cli.app import app

PAGE = Path(__file__).parents[1] / "docs/commands.md"
GUIDES = {
    "fill": "fill.md",
    "score": "score.md",
    "correct": "correct.md",
    "generate": "generate.md",
    "train": "train.md",
    "eval": "eval.md",
    "compare": "compare.md",
    "annotate": "graphs.md#annotate",
    "export": "runs.md#export",
    "serve": "serve.md",
    "doctor": "devices.md#doctor",
    "harness": "eval.md#lm-evaluation-harness",
    "inspect layout": "architecture.md#layouts",
    "inspect attention": "graphs.md#seeing-the-effect",
    "inspect spectrum": "inspect.md#inspect-spectrum",
    "inspect perturbation": "inspect.md#inspect-perturbation",
}
ROOT = typer.main.get_command(app)


def commands(group=ROOT, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def spellings(parameter):
    is_flag = parameter.opts[0].startswith("-")
    return [*parameter.opts, *parameter.secondary_opts] if is_flag else [parameter.name.upper()]


def entry(parameter):
    names = ", ".join(f"`{name}`" for name in spellings(parameter))
    words = (parameter.help or "").replace("<", r"\<").replace("___", "`___`")
    if parameter.required:
        words += " Required."
    elif parameter.default is not None and parameter.default is not False:
        words += f" Default: {parameter.default}."
    return f"- {names}: {words.strip()}"


def page():
    lines = [
        "# Commands",
        "",
        "A flag that several commands share is described under the first. These two go before the command:",
        "",
        *map(entry, ROOT.params),
    ]
    described_under = {}
    for name, command in commands():
        lines += ["", f"## `{name}`", "", f"{command.help} [Guide]({GUIDES[name]}).", ""]
        shared = defaultdict(list)
        for parameter in command.params:
            first = described_under.setdefault(entry(parameter), name)
            if first == name:
                lines.append(entry(parameter))
            else:
                shared[first].append(f"`{spellings(parameter)[0]}`")
        lines += [f"- As in `{first}`: {', '.join(flags)}." for first, flags in shared.items()]
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
