"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from bothways import limits
from bothways.settings.generation import DEFAULT_BLOCK, DEFAULT_THRESHOLD, CacheKind

Model = Annotated[str, Option("--model", "-m", help="A hub name, a folder or a run.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. Default: the best here.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16, float16, or on CUDA 4bit. Default: by device.")]
Window = Annotated[
    int | None,
    Option(help=f"Most tokens in view at once. Default: the model's context, up to {limits.DEFAULT_WINDOW}."),
]
Effort = Annotated[int, Option(help=f"1 to {limits.EFFORT}. Each step tries twice as many candidates.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]
Csv = Annotated[bool, Option("--csv", help="Print long-format CSV.")]

Input = Annotated[
    str | None,
    Option("--input", "-i", help="A text, JSONL, CSV or TSV file, gzipped or not; - is standard input."),
]
Output = Annotated[Path | None, Option("--output", "-o", help="Write .jsonl, .csv, .tsv or .html.")]
Column = Annotated[str, Option(help="The column that holds the text.")]
Lines = Annotated[bool, Option("--lines", help="Each line of a text file is one input.")]
Format = Annotated[
    Literal["text", "jsonl", "csv", "tsv"] | None,
    Option("--format", help="The input's format. Default: by its name and first line."),
]
Encoding = Annotated[str | None, Option(help="The input's encoding. Default: detected.")]

Data = Annotated[
    list[str] | None,
    Option(help="A file, a folder, task:NAME, or a hub data set as OWNER/NAME[:CONFIG][@SPLIT]. May repeat."),
]
Separator = Annotated[str | None, Option(help=r"What ends a document, such as '<|endoftext|>' or '\n\n'.")]
TextColumn = Annotated[str | None, Option(help="The column with the text or conversation. Default: by name.")]
PromptColumn = Annotated[str | None, Option(help="The column with what is given and not predicted.")]
ResponseColumn = Annotated[str | None, Option(help="The column with what follows it.")]
Part = Annotated[
    Literal["all", "train", "test"] | None, Option(help="test is every tenth passage, and train is the rest.")
]
Steps = Annotated[int | None, Option(help="Stop after this many steps.")]
Minutes = Annotated[float | None, Option(help="Stop after this many minutes.")]
Tokens = Annotated[int | None, Option(help="Stop after this many tokens of text.")]
Set = Annotated[list[str] | None, Option("--set", help="NAME=VALUE, for any setting. May repeat.")]

Threshold = Annotated[
    float | None,
    Option(help=f"A diffusion run commits every token that is this sure. Default: {DEFAULT_THRESHOLD}."),
]
PerPass = Annotated[int | None, Option(help="Commit this many tokens a pass instead.")]
Block = Annotated[
    int | None, Option(help=f"Under full attention, the masks open at once. Default: {DEFAULT_BLOCK}.")
]
Revise = Annotated[
    int | None, Option(help="Write again the tokens of each block that are most to blame, this many.")
]
Cache = Annotated[
    CacheKind | None,
    Option(help="Default: exact. static compiles the step; prefix and dual approximate full attention."),
]


def unescaped(separator: str | None) -> str | None:
    """A shell makes it awkward to type a line break."""
    return separator and separator.replace("\\r\\n", "\n").replace("\\n", "\n").replace("\\t", "\t")
