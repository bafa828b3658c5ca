"""Accuracy on puzzles whose answers the model writes, with the passes that it took."""

from dataclasses import asdict, replace
from typing import Any

from bothways.decode.decoder import Decoder
from bothways.errors import unless_failed
from bothways.evaluation.measured import Measured
from bothways.generation.generate import generate_all
from bothways.puzzles import sudoku
from bothways.report.messages import Messages
from bothways.results import GenerateResult
from bothways.settings.generation import GenerateSettings
from bothways.tasks.sudoku import marks


def measure_sudoku(
    decoder: Decoder,
    puzzles: list[str],
    settings: GenerateSettings,
    origin: dict[str, Any],
    messages: Messages,
) -> Measured:
    vocabulary, grid = decoder.vocabulary, sudoku.grids()[0]
    whole = vocabulary.encode(sudoku.prompt(grid) + sudoku.response(grid)).tokens
    settings = replace(settings, max_tokens=len(whole) - len(vocabulary.encode(sudoku.prompt(grid)).tokens))
    written: list[GenerateResult] = []
    with messages.progress(lambda: ("puzzles", len(written), len(puzzles))):
        for outcome in generate_all(decoder, map(sudoku.prompt, puzzles), settings):
            written.append(unless_failed(outcome))
    passes = sum(result.passes for result in written)
    metrics = marks(puzzles, [result.text for result in written]) | {
        "passes": passes / len(written),
        "tokens_per_pass": sum(result.tokens for result in written) / passes,
    }
    return Measured(metrics, len(puzzles), settings=origin | asdict(settings))
