"""Next-token logits for a tree's nodes, from a model that cannot run the tree as one layout."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from bothways.decode.decoder import Decoder
from bothways.decode.tree import Node
from bothways.layout import Layout, Merged, merged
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
    at_once = max(1, TOKENS_AT_ONCE // len(texts[0]))  # the first is the longest
    parts = (slice(start, start + at_once) for start in range(0, len(texts), at_once))
    batches = [decoder.network.run_plain(texts[part], wanted[part]) for part in parts]
    return torch.cat(batches)[torch.tensor(rows).argsort()]


def queried_logits(decoder: Decoder, nodes: list[Node]) -> Tensor:
    """For a model that was trained out of plain passes: a query for each node, given the path to it."""

    def query(node: Node) -> Layout:
        before = [earlier.token for earlier in node.path()[1:]]
        blanks = max(1, min(BLANKS_AHEAD, decoder.window - 1 - len(before)))
        example = decoder.example(before + [0] * blanks)
        return decoder.method.query(example, range(len(before)), [len(before)])[-1].trimmed()

    found: list[Tensor] = []
    for group in _passes(merged(map(query, nodes))):
        logits = decoder.network.run(Plan([Segment(built) for built in group]))
        parts = logits.split([len(built.slots) for built in group])
        found += [part[built.rows] for built, part in zip(group, parts, strict=True)]
    return torch.cat(found)


def _passes(layouts: Iterable[Merged]) -> Iterator[list[Merged]]:
    group, size = list[Merged](), 0
    for built in layouts:
        if group and size + len(built) > TOKENS_AT_ONCE:
            yield group
            group, size = [], 0
        group.append(built)
        size += len(built)
    yield group
