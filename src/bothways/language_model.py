"""The Python interface: `load` gives a model that fills and scores."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from bothways import limits
from bothways.decode import gaps
from bothways.decode.decoder import Decoder
from bothways.decode.fill import fill
from bothways.decode.jobs import Job, run_jobs
from bothways.decode.markup import Template, parse_template
from bothways.decode.score import score
from bothways.decode.tree import TokenTree
from bothways.decode.words import read_passage
from bothways.errors import BothwaysError
from bothways.model.check import check_causal, layout_refusal
from bothways.model.device import choose_device, choose_dtype
from bothways.model.loading import load_pretrained
from bothways.model.network import Network
from bothways.model.vocabulary import Vocabulary
from bothways.results import FillResult, ScoreResult
from bothways.settings import DEFAULT_EFFORT, DEFAULT_FILLS, DEFAULT_MODEL, FillSettings, Punctuation, ScoreSettings

T = TypeVar("T")
