import dataclasses
from itertools import combinations
from random import Random

import dense_masks
import pytest
import torch

from bothways import (
    C2DLM,
    AnchoredCopies,
    Example,
    Graph,
    Layout,
    PaperCopies,
    Ranges,
    Sigma,
    block_layout,
    causal_layout,
    masked_layout,
)
from bothways.methods.registry import built_in_methods


@pytest.mark.parametrize("seed", range(40))
def test_every_builders_ranges_are_its_dense_mask(seed):
    rng = Random(seed)
    length = rng.randint(1, 24)
    example, order = Example(range(2, 2 + length), 0, 0, 1), rng.sample(range(length), length)
    given, asked = order[: (cut := rng.randrange(length))], order[cut:]
    size, weights = rng.randint(1, 6), dict.fromkeys(asked, 1.0)
    offset = rng.randrange(size)
    for layout, reference, *arguments in [
        (causal_layout(example.tokens, 0), dense_masks.causal),
        (masked_layout(example, given, weights), dense_masks.full),
        (AnchoredCopies().layout(example.tokens, given, 0), dense_masks.anchored, given),
        (PaperCopies().layout(example.tokens, given, 0), dense_masks.paper, given),
        (*Sigma().query(example, given, asked), dense_masks.sigma, given, asked),
        (
            block_layout(example, given, weights, size, seed % 2, offset),
            dense_masks.blocks,
            asked,
            size,
            offset,
        ),
    ]:
        expected = reference(layout, *arguments)
        assert torch.equal(layout.ranges.dense(), expected), reference.__name__
        assert layout.ranges.is_causal == torch.equal(expected, dense_masks.causal(layout))
        assert layout.ranges.is_full == expected.all()
        shorter = (
            one.with_predictions(slice(1)).trimmed() for one in (layout, layout.replace(sees=expected))
        )
        assert torch.equal(*(one.sees for one in shorter))


@pytest.mark.parametrize("seed", range(30))
def test_a_sparse_guide_is_the_dense_one(seed):
    rng = Random(seed)
    concepts = [(start, start + rng.randint(0, 4)) for start in rng.choices(range(16), k=6)]
    graph = Graph(concepts, rng.sample([*combinations(range(6), 2)], 6))
    method = C2DLM(layout=("diffusion", "block", "causal")[seed % 3], shift=bool(seed % 2))
    [layout] = method.layouts(Example(range(2, 22), 3, 0, 1, graph=graph), rng)
    expected = dense_masks.guide(graph, layout, method.shift or method.layout == "causal")
    assert torch.equal(layout.guide, expected)
    shorter = layout.with_predictions(slice(1, 5)).trimmed()
    assert torch.equal(shorter.guide, expected[1:5, : len(shorter)])


def test_ranges_may_come_in_any_order_overlap_or_be_empty():
    bounds, column = torch.randint(9, (4, 400), generator=torch.Generator().manual_seed(0)), torch.arange(9)
    inside = (bounds[::2, :, None] <= column) & (column < bounds[1::2, :, None])
    ranges = Ranges.of(*bounds)
    assert torch.equal(ranges.contains(torch.arange(400)[:, None], column), inside.any(0))
    assert torch.equal(ranges.counts, inside.any(0).sum(1))


@pytest.mark.parametrize("kind", built_in_methods())
def test_no_method_builds_a_dense_matrix(kind, monkeypatch):
    monkeypatch.delattr(Ranges, "dense")
    monkeypatch.delattr("bothways.SparseGuide.dense")
    example = Example(range(2, 3000), 10, 0, 1, graph=Graph([(0, 5), (900, 990)], [(0, 1)]))
    for layout in kind().layouts(example, Random(0)):
        assert layout.ranges is not None
        assert (layout.sparse_guide is not None) == kind.needs_graphs


def test_a_plugin_can_treat_the_mask_and_the_guide_as_tensors():
    layout, guide = causal_layout([5, 6], 0), torch.tensor([[0, 0, 0], [1, -1, 0]])
    changed = dataclasses.replace(layout, sees=layout.sees | layout.sees.T, guide=guide)
    assert changed.sees.all()
    assert torch.equal(Layout(**vars(changed)).guide, guide)
    with pytest.raises(ValueError, match="within the layout"):
        layout.replace(sees=Ranges.of(0, [1, 2, 4]))
