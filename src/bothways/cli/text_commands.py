"""The commands `fill`, `score`, `correct` and `generate`."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import Argument, Exit, Option

from bothways.cli.flags import Given, ProposerName, refuse_a_path, with_flags
from bothways.errors import BothwaysError
from bothways.settings.correct import CorrectSettings
from bothways.settings.files import FileSettings, FillColumns, ScoreColumns
from bothways.settings.fill import FillSettings
from bothways.settings.generate import GenerateSettings
from bothways.settings.model import USUAL, ModelSettings
from bothways.settings.score import ScoreSettings
from bothways.startup import launched_processes

if TYPE_CHECKING:
    from bothways.files.opening import InputFile
    from bothways.llm import LLM
    from bothways.tables.tasks import CorrectTable, TableTask


GAP_FORMS = """\b
___                  any length, even part of a word
___{2}  ___{0,2}     that many words
___{5 chars}         that many characters
___{6 letters}       only letters, or with digits only digits
___{re:br[a-z]{4}}   what matches a regular expression
___{2,4 tokens}      that many tokens
___{line}            up to the end of the line
___{1,3 lines}       that many lines
___{sentence}        one whole sentence
___{cat|dog}         one of these
___{the|}            this word or none"""


@with_flags
def fill(
    text: Annotated[str | None, Argument(help="Text with ___ where something is missing.")] = None,
    *,
    table: FillColumns,
    settings: FillSettings,
    files: FileSettings,
    model: ModelSettings,
    proposer: ProposerName = None,
) -> None:
    """Fill the gaps in a text, using what comes before and after them."""
    from bothways.tables.tasks import FillTable

    if text is None and not files.input and table.model_fields_set & {"prefix", "suffix"}:
        text = settings.gap or "___"
    _process(FillTable(files.column, settings, table), text, files, model, proposer)


@with_flags
def score(
    text: Annotated[str | None, Argument(help="Text to score. [[Brackets]] mark a span.")] = None,
    *,
    table: ScoreColumns,
    settings: ScoreSettings,
    files: FileSettings,
    model: ModelSettings,
) -> None:
    """Give each word's surprisal, from the left and from both sides."""
    from bothways.files.output import output_format
    from bothways.tables.tasks import score_table

    formats = [
        kind for kind in (_printed_format(files), files.output and output_format(files.output)) if kind
    ]
    _process(score_table(files.column, settings, table, formats), text, files, model)


@with_flags
def correct(
    text: Annotated[str | None, Argument(help="A damaged text, such as OCR or a draft with slips.")] = None,
    *,
    flags: Annotated[dict[str, Any], Given(CorrectSettings, only=["threshold", "hyphens"])],
    keep: Annotated[Path | None, Option(help="A file of words never to change.")] = None,
    pairs: Annotated[
        Path | None, Option(help="Pages that you have corrected, in the columns damaged and true.")
    ] = None,
    files: FileSettings,
    model: ModelSettings,
) -> None:
    """Find and mend the slips in a text, with no gaps marked."""
    from bothways.tables.read import read_corrected_pairs, read_kept_words
    from bothways.tables.tasks import CorrectTable

    for source in filter(None, (keep, pairs)):
        if files.output is not None and _identity(source) == (_identity(files.output) or False):
            raise BothwaysError(f"{files.output} is an input too", "write the results to another file")
    settings = CorrectSettings(
        **flags,
        keep=read_kept_words(keep) if keep else (),
        pairs=read_corrected_pairs(pairs) if pairs else (),
    )
    task = CorrectTable(files.column, settings)
    if _is_collection(files):
        _correct_into_folder(task, text, files, model)
    else:
        _process(task, text, files, model, more_formats=_document_formats(files))


def _document_formats(files: FileSettings) -> dict[str, str]:
    """A document comes back under its own ending, and a page of HTML or hOCR under any of HTML's."""
    from bothways.files.document import FORMATS
    from bothways.files.opening import FORMATS as TABLES
    from bothways.files.opening import extension
    from bothways.files.output import DOCUMENT_FORMATS

    own = {extension(name) for name in files.input[:1] if not files.input[1:]} - TABLES.keys() - {""}
    if any(FORMATS.get(ending) == "html" for ending in own):
        own |= {".html", ".htm"}
    return dict.fromkeys(own, "text") | DOCUMENT_FORMATS


def _is_collection(files: FileSettings) -> bool:
    out = files.output
    names_a_folder = out is not None and (out.is_dir() or (len(files.input) > 1 and not out.suffix))
    return bool(files.input) and (names_a_folder or any(map(os.path.isdir, files.input)))


def _correct_into_folder(
    task: "CorrectTable", text: str | None, files: FileSettings, model: ModelSettings
) -> None:
    from bothways.cli.running import load_llm
    from bothways.files.output import DOCUMENT_FORMATS, OUTPUT_FORMATS
    from bothways.report.progress import Reporter
    from bothways.report.text import json_line
    from bothways.tables.folders import FolderCorrection

    out = files.output
    if out is None or (out.suffix.lower() in OUTPUT_FORMATS | DOCUMENT_FORMATS and not out.is_dir()):
        raise BothwaysError("A folder is corrected into a folder", "name one with --output")
    if text is not None or files.model_fields_set & {"column", "sheet", "lines", "format", "as_csv"}:
        raise BothwaysError(
            "A folder's files are whole documents",
            "drop any text, --column, --sheet, --lines, --format and --csv",
        )
    if launched_processes() > 1:
        raise BothwaysError("A folder is corrected in one process", "run it without the launcher")
    reporter = Reporter(quiet=False)
    correction = FolderCorrection(task, out, files.encoding, files.resume, reporter)
    for name, result in correction.run(files.input, partial(load_llm, model, reporter)):
        if files.as_json:
            print(end=json_line(result.to_dict() | {"file": name}), flush=True)
    raise Exit(1 if correction.failures else 0)


@with_flags
def generate(
    text: Annotated[str | None, Argument(help="The text to continue. It may be empty.")] = None,
    *,
    flags: Annotated[dict[str, Any], Given(GenerateSettings)],
    files: FileSettings,
    model: ModelSettings,
) -> None:
    """Continue a text or a conversation. A diffusion run generates several tokens in each forward pass."""
    from bothways.files.conversation import CHAT_COLUMNS
    from bothways.report.terminal import live_generation
    from bothways.tables.tasks import GenerateTable, Outcome

    files = files.replace(column=_chat_column(files) or files.column)
    settings = GenerateSettings.for_prompts(flags, set(files.column) <= set(CHAT_COLUMNS))

    class LiveGeneration(GenerateTable):
        def run(self, llm: "LLM", inputs: Iterable[Any]) -> Iterator[Outcome]:
            from bothways.generate.generator import generate_all

            with live_generation(text or "") as watch:
                return iter(list(generate_all(llm, inputs, settings, watch)))

    is_live = text not in (None, "-") and sys.stderr.isatty()
    task = (LiveGeneration if is_live else GenerateTable)(files.column, settings)
    _process(task, text, files, model.replace(dtype=model.dtype or USUAL), shows_bar=not is_live)


def _process(
    task: "TableTask",
    text: str | None,
    files: FileSettings,
    model: ModelSettings,
    proposer: str | None = None,
    shows_bar: bool = True,
    more_formats: dict[str, str] | None = None,
) -> None:
    """Run the pipeline on what the flags name. Under a launcher, the other processes only work for it."""
    from bothways.cli.launch import Launch
    from bothways.cli.running import load_llm
    from bothways.files.output import OUTPUT_FORMATS, OutputFile
    from bothways.report.progress import Reporter
    from bothways.tables.pipeline import Pipeline
    from bothways.tables.write import writer_on

    launch = Launch()
    reporter = Reporter(quiet=launch.rank > 0)
    with ExitStack() as stack:

        def load() -> "LLM":
            return load_llm(stack.enter_context(launch.joined(model)), reporter, proposer)

        if launch.rank > 0:
            launch.serve(partial(task.outcomes, load()))
            return
        given = _input(task, text, files)
        kind = _printed_format(files)
        _refuse_overwriting(given, files.output)
        file = (
            None
            if files.output is None
            else OutputFile(files.output, files.resume, OUTPUT_FORMATS | (more_formats or {}))
        )
        printer = None if kind is None else partial(writer_on, sys.stdout, kind, task, header=[])
        pipeline = Pipeline(task, load, reporter.say, reporter, launch.shared, shows_bar)
        pipeline.process(given, printer, file)
    raise Exit(1 if pipeline.counts.failures else 0)


def _printed_format(files: FileSettings) -> str | None:
    if files.as_json or files.as_csv:
        return "json" if files.as_json else "csv"
    return "table" if files.output is None else None


def _input(task: "TableTask", text: str | None, files: FileSettings) -> "str | list[InputFile]":
    """The text on the command line, the named files, or whatever is piped in."""
    from bothways.files.opening import InputFile
    from bothways.files.text import STANDARD_INPUT

    piped = InputFile(STANDARD_INPUT, task.needed, files.lines, files.format, files.encoding, files.sheet)
    if text is not None and files.input:
        raise BothwaysError("There is both a text and --input", "give one of them")
    if text is not None and text != STANDARD_INPUT:
        if piped != InputFile():
            raise BothwaysError("Column and file options need a file", "give it with --input")
        refuse_a_path(text)
        return text
    if text is None and not files.input and sys.stdin.isatty():
        raise BothwaysError("There is no input", "give a text in quotes, or a file with --input")
    if files.input.count(STANDARD_INPUT) > 1:
        raise BothwaysError("Standard input is named twice", "give - once")
    return [replace(piped, path=path) for path in files.input] or [piped]


def _refuse_overwriting(given: "str | list[InputFile]", output: Path | None) -> None:
    """A shell's < and > can name a file too."""
    printed = _identity(sys.stdout)
    written = output and _identity(output)
    for file in [] if isinstance(given, str) else given:
        source = _identity(sys.stdin if file.is_piped else Path(file.path))
        if source is not None and source in (printed, written):
            name = output if source == written else "Standard output"
            raise BothwaysError(f"{name} is the input too", "write the results to another file")
    if written is not None and written == printed:
        raise BothwaysError(f"{output} is standard output too", "drop --output or the redirection")


def _identity(file: Path | TextIO) -> tuple[int, int] | None:
    """None unless it is a plain file that exists."""
    with suppress(OSError, ValueError):
        found = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
        return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None
    return None


def _chat_column(files: FileSettings) -> str | None:
    """The column of conversations, in a file that has no texts."""
    from bothways.files.conversation import CHAT_COLUMNS
    from bothways.files.opening import InputFile, open_rows
    from bothways.files.rows import MissingColumnError, find_column

    if "column" in files.model_fields_set or not files.input or not Path(files.input[0]).is_file():
        return None
    try:
        with open_rows(
            InputFile(files.input[0], files.column, files.lines, files.format, files.encoding, files.sheet)
        ):
            return None
    except MissingColumnError as error:
        return next((name for name in CHAT_COLUMNS if find_column(name, error.names)), None)
