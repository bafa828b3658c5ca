"""Filling or scoring a stream of inputs. An input that cannot be read keeps its place as an error."""

from collections.abc import Iterable, Iterator
from typing import NoReturn

from bothways.decode.decoder import Decoder
from bothways.decode.fill import fill
from bothways.decode.jobs import Job, run_jobs
from bothways.decode.markup import Template
from bothways.decode.score import score
from bothways.decode.words import Passage
from bothways.errors import BothwaysError
from bothways.results import FillResult, ScoreResult
from bothways.settings import FillSettings, ScoreSettings

SHARED_CHARACTERS = 12
MOST_SHARERS = 16


def fill_all(
    decoder: Decoder, templates: Iterable[Template | BothwaysError], settings: FillSettings
) -> Iterator[FillResult | BothwaysError]:
    if settings.fast and not decoder.method.sees_ahead:
        raise BothwaysError(
            "--fast needs a model that sees ahead; name a run of `bothways train acgpt`, or drop it."
        )
    jobs = (failing(t) if isinstance(t, BothwaysError) else fill(decoder, t, settings) for t in templates)
    return run_jobs(decoder, jobs)


def score_all(
    decoder: Decoder, passages: Iterable[Passage | BothwaysError], settings: ScoreSettings
) -> Iterator[ScoreResult | BothwaysError]:
    def jobs() -> Iterator[Job[ScoreResult]]:
        tree, previous, sharers = decoder.new_tree(), "", 0
        for passage in passages:
            if isinstance(passage, BothwaysError):
                yield failing(passage)
                continue
            # The conditions of one stimulus usually begin alike, and on one tree that part runs once.
            opening = (passage.context + passage.text)[:SHARED_CHARACTERS]
            if opening != previous or sharers == MOST_SHARERS:
                tree, previous, sharers = decoder.new_tree(), opening, 0
            sharers += 1
            yield score(decoder, tree, passage, settings)

    return run_jobs(decoder, jobs())


def failing(error: BothwaysError) -> Job[NoReturn]:
    yield []
    raise error
