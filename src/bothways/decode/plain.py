"""Next-token logits for a tree's nodes, from a model that cannot run the tree as one layout."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bothways.decode.decoder import Decoder
from bothways.decode.tree import Node
from bothways.model.attention import Plan, Segment

TOKENS_AT_ONCE = 2048
BLANKS_AHEAD = 8  # a masked model has seen few texts that end with the token it is asked for


def plain_logits(decoder: Decoder, nodes: list[Node]) -> Tensor:
    """For a model that fails the load-time check: one whole text for each branch that the nodes lie on."""
    unassigned = {node: row for row, node in enumerate(nodes)}
    texts, wanted, rows = [], [], []
    for leaf in sorted(nodes, key=lambda node: -node.position):
        if leaf in unassigned:
            path = leaf.path()
            texts.append([node.token for node in path])
            wanted.append([node.position for node in path if node in unassigned])
            rows += [unassigned.pop(path[position]) for position in wanted[-1]]
    batches = [decoder.network.run_plain(texts[part], wanted[part]) for part in _parts([*map(len, texts)])]
    return torch.cat(batches)[torch.tensor(rows).argsort()]


def queried_logits(decoder: Decoder, nodes: list[Node]) -> Tensor:
    """For a model that was trained out of plain passes: a query for each node, given the path to it."""
    segments = []
    for node in nodes:
        before = [earlier.token for earlier in node.path()[1:]]
        blanks = max(1, min(BLANKS_AHEAD, decoder.window - 1 - len(before)))
        query = decoder.method.query(
            decoder.example(before + [0] * blanks), range(len(before)), [len(before)]
        )
        segments.append(Segment(query[-1]))
    lengths = [len(segment.layout) for segment in segments]
    return torch.cat([decoder.network.run(Plan(segments[part])) for part in _parts(lengths)])


def _parts(lengths: list[int]) -> Iterator[slice]:
    count = max(1, TOKENS_AT_ONCE // max(lengths))
    return (slice(start, start + count) for start in range(0, len(lengths), count))
