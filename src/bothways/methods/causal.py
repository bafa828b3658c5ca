"""Ordinary next-token training, the baseline of every other method."""

from dataclasses import dataclass
from random import Random

from bothways import layout
from bothways.layout import Layout
from bothways.methods.batch import Example
from bothways.methods.method import Method


@dataclass(frozen=True)
class Causal(Method):
    name = "causal"

    def layouts(self, example: Example, chance: Random) -> list[Layout]:
        return [layout.causal(example.tokens, example.bos).keeping(slice(example.prompt, None)).trimmed()]
