"""Cutting a corpus into windows, and measuring a model on them."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice

from bothways import limits
from bothways.corpus.packing import Piece, windows
from bothways.corpus.sources import Corpus
from bothways.decode.decoder import Decoder
from bothways.errors import BothwaysError
from bothways.evaluation.decoding import decoding
from bothways.evaluation.likelihood import conditionals, perplexity
from bothways.evaluation.measured import Measured
from bothways.evaluation.samples import mauve
from bothways.report.messages import Messages
from bothways.settings.evaluation import TextTaskSettings
from bothways.settings.generation import DECODING, GenerateSettings
from bothways.settings.training import DEFAULT_LENGTH, PROMPTED_LENGTH

PERPLEXITY_LENGTH = 1024
FEWEST_FOR_MAUVE = 20  # it makes a cluster for each ten texts, and needs two


def measure_text(
    task: str,
    decoder: Decoder,
    settings: TextTaskSettings,
    writing: GenerateSettings,
    has_prompts: bool,
    messages: Messages,
) -> Measured:
    length = settings.length or _usual_length(task, decoder, has_prompts)
    if length >= decoder.window:
        raise BothwaysError(
            f"The model's window is {decoder.window:,} tokens; give a --length below that, or raise --window."
        )
    corpus, count = Corpus(settings, "test", messages.say), 0

    def cut(source: Corpus) -> Iterator[Piece]:
        return windows(source.passages(), decoder.vocabulary, length, source.tally)

    def counted() -> Iterator[Piece]:
        nonlocal count
        for window in islice(cut(corpus), 0, total * stride, stride):
            count += 1
            yield window

    # Tokenising twice costs little beside a model, and gives the time left.
    trial, wanted = Corpus(settings, "test"), settings.limit or limits.EXAMPLES + 1
    available = sum(1 for _ in islice(cut(trial), None if settings.spread else wanted))
    total, stride = min(available, wanted), max(1, available // wanted)
    if total > limits.EXAMPLES:
        raise BothwaysError(f"{corpus.name} has over {limits.EXAMPLES:,} windows; use --limit.")
    if total < (fewest := FEWEST_FOR_MAUVE if task == "mauve" else 1):
        reason = " ".join(trial.tally.lines()) or "Give more text."
        raise BothwaysError(f"{corpus.name} gives {total} windows, and {task} needs {fewest}. {reason}")

    with messages.progress(lambda: ("windows", count, total)):
        if task == "perplexity":
            measured = perplexity(decoder, counted(), settings.seed, settings.draws)
        elif task == "conditionals":
            measured = Measured(conditionals(decoder, counted(), settings.seed))
        elif task == "decoding":
            own = {name: getattr(writing, name) for name in DECODING}
            measured = Measured(decoding(decoder, counted(), writing), settings=own)
        else:
            measured = Measured(mauve(decoder, counted(), settings.seed, settings.judge))
    idle = {"judge": task != "mauve", "draws": not measured.bound}
    used = {
        name: value for name, value in asdict(replace(settings, length=length)).items() if not idle.get(name)
    }
    return replace(measured, examples=total, skipped=corpus.tally.lines(), settings=used | measured.settings)


def _usual_length(task: str, decoder: Decoder, has_prompts: bool) -> int:
    if task == "perplexity":
        return min(PERPLEXITY_LENGTH, decoder.window - 1)
    if decoder.record is not None:
        return decoder.trained_length
    return min(PROMPTED_LENGTH if has_prompts else DEFAULT_LENGTH, decoder.window - 1)
