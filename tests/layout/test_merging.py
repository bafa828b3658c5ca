"""Merged layouts give each original's logits, in fewer slots."""

from random import Random

import pytest
import torch
from families import tiny_model

from bothways.layout import merged, merging
from bothways.methods import MLM, Block, Example, GreenShell, Sigma
from bothways.model.attention import Plan, Segment
from bothways.model.network import Network

METHODS = [Block(block_size=4), Block(block_size=3, shift=True), GreenShell(shift=True), Sigma(), MLM()]


def queries(method, seed):
    """Candidates that part from one text at random places, and some that repeat."""
    chance = Random(seed)
    stem = [chance.randrange(2, 9) for _ in range(30)]
    texts = [
        stem[: chance.randint(20, 30)] + chance.choices([2, 3], k=chance.randint(0, 3)) for _ in range(20)
    ]
    examples = [Example([*text, 4], 0, bos=0, mask=1) for text in texts]
    asked = ((one, len(one.tokens) - 1) for one in examples)
    return [method.query(one, range(last), [last])[0] for one, last in asked]


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
@pytest.mark.parametrize("added", [16, 512])
@torch.no_grad()
def test_merging_changes_no_logit(method, added, monkeypatch):
    monkeypatch.setattr(merging, "ADDED_SLOTS", added)
    network, layouts = Network(tiny_model()), queries(method, added)
    expected = torch.cat([network.run(Plan([Segment(built)])) for built in layouts])
    groups = list(merged(built.trimmed() for built in layouts))
    found = torch.cat([network.run(Plan([Segment(built)]))[built.rows] for built in groups])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert torch.cat([built.wanted for built in groups]).tolist() == [4] * len(layouts)


@pytest.mark.parametrize("method", METHODS[:-1], ids=lambda method: method.name)
def test_what_is_shared_runs_once(method):
    layouts = [built.trimmed() for built in queries(method, 0)]
    assert sum(map(len, merged(layouts))) < sum(map(len, layouts)) / 2
