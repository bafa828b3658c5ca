"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from bothways import limits

MODEL, FILES = "Model", "Files"

Model = Annotated[str, Option("--model", "-m", help="A hub name or a folder.", rich_help_panel=MODEL)]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N or mps. Default: the best here.", rich_help_panel=MODEL)
]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. Default: by device.", rich_help_panel=MODEL)
]
Window = Annotated[
    int | None,
    Option(
        help=f"Most tokens in view at once. Default: the model's context, up to {limits.DEFAULT_WINDOW}.",
        rich_help_panel=MODEL,
    ),
]
Effort = Annotated[int, Option(help=f"1 to {limits.EFFORT}. Each step tries twice as many candidates.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]
Csv = Annotated[bool, Option("--csv", help="Print long-format CSV.")]

Input = Annotated[
    str | None,
    Option(
        "--input",
        "-i",
        help="A text, JSONL, CSV or TSV file, gzipped or not; - is standard input.",
        rich_help_panel=FILES,
    ),
]
Output = Annotated[
    Path | None, Option("--output", "-o", help="Write .jsonl, .csv, .tsv or .html.", rich_help_panel=FILES)
]
Column = Annotated[str, Option(help="The column that holds the text.", rich_help_panel=FILES)]
Lines = Annotated[
    bool, Option("--lines", help="Each line of a text file is one input.", rich_help_panel=FILES)
]
Format = Annotated[
    Literal["text", "jsonl", "csv", "tsv"] | None,
    Option(
        "--format", help="The input's format. Default: by its name and first line.", rich_help_panel=FILES
    ),
]
Encoding = Annotated[
    str | None, Option(help="The input's encoding. Default: detected.", rich_help_panel=FILES)
]
