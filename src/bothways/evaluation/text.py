"""Measuring a model on windows of running text."""

from dataclasses import asdict, replace

from bothways.analysis.windows import Windows
from bothways.decode.decoder import Decoder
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
    settings = replace(settings, length=settings.length or _usual_length(task, decoder, has_prompts))
    cut = Windows(decoder, settings, "test", messages)
    cut.require(FEWEST_FOR_MAUVE if task == "mauve" else 1, task)
    with messages.progress(lambda: ("windows", cut.done, cut.total)):
        if task == "perplexity":
            measured = perplexity(decoder, cut, settings.seed, settings.draws)
        elif task == "conditionals":
            measured = Measured(conditionals(decoder, cut, settings.seed))
        elif task == "decoding":
            own = {name: getattr(writing, name) for name in DECODING}
            measured = Measured(decoding(decoder, cut, writing), settings=own)
        else:
            measured = Measured(mauve(decoder, cut, settings.seed, settings.judge))
    idle = {"judge": task != "mauve", "draws": not measured.bound}
    used = {name: value for name, value in asdict(settings).items() if not idle.get(name)}
    return replace(
        measured, examples=cut.total, skipped=cut.corpus.tally.lines(), settings=used | measured.settings
    )


def _usual_length(task: str, decoder: Decoder, has_prompts: bool) -> int:
    if task == "perplexity":
        return min(PERPLEXITY_LENGTH, decoder.window - 1)
    if decoder.record is not None:
        return decoder.trained_length
    return min(PROMPTED_LENGTH if has_prompts else DEFAULT_LENGTH, decoder.window - 1)
