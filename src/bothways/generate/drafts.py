"""Drafts: guesses at the coming tokens, which are checked in the forward pass that gives the next one.

They come from a drafter's masks (methods/draft.py) and from prompt lookup, and form a tree below the last
token. Each node draws the base model's own next token, with the noise that plain decoding would use at that
place, and the text follows the tree for as long as it agrees. So the text is the base model's, and a wrong
draft costs only its slot. Masks hang from the nodes at which the text is likely to leave the tree, and draft
for the next pass.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, count
from operator import mul
from typing import NamedTuple

from bothways.corpora.bigrams import Bigrams
from bothways.engine.sequence import TreeSlot
from bothways.generate.acceptance import Acceptance
from bothways.generate.lookup import PromptLookup
from bothways.methods.sampler import CausalSampler

LEAST_CHANCE = 0.01  # of a node that is considered at all
SUREST = 0.99
WORTH_A_TREE = 0.3  # the chance that a lookup needs, where no mask drafts
# A lookup is confident if that many of its tokens are all right with that chance.
CONFIDENT_TOKENS = 4
CONFIDENT = 0.5

Guess = dict[int, float]  # a mask's likeliest tokens, with their chances


class TreeSizes(NamedTuple):
    """The slots of each sequence's tree, beside its last token."""

    usual: int
    long: int  # for a confident lookup


# By the largest batch that gets them. A CPU runs about four tokens for the price of one, and a GPU about 128.
SIZES_ON_CPU = {1: TreeSizes(3, 11), 2: TreeSizes(0, 7), 4: TreeSizes(0, 3)}
SIZES_ON_GPU = {4: TreeSizes(15, 31), 16: TreeSizes(7, 15), 32: TreeSizes(3, 7)}


def tree_sizes(is_cpu: bool, batch: int) -> TreeSizes:
    table = SIZES_ON_CPU if is_cpu else SIZES_ON_GPU
    return next((sizes for largest, sizes in table.items() if batch <= largest), TreeSizes(0, 0))


@dataclass(eq=False, slots=True)
class DraftNode:
    path: tuple[int, ...]  # the drafts down to its own; the root is the text's last token, and has none
    chance: float  # that all of those are right
    parent: "DraftNode | None" = None
    children: dict[int, "DraftNode"] = field(default_factory=dict)
    masks: int = 0
    # What the pass gave: the base model's next token, and each mask's tokens and chances.
    draws: list[list[float]] = field(default_factory=list)
    guesses: list[list[float]] = field(default_factory=list)

    def walk(self) -> Iterator["DraftNode"]:
        """Depth first, and the likeliest child first."""
        yield self
        for child in self.children.values():
            yield from child.walk()


# A node, and how many masks it has once this has been added to the tree. With none, it is the node itself.
Addition = tuple[DraftNode, int]


class Drafter:
    """One generation's. It plans each pass's tree, and learns from the text how far to trust its sources."""

    def __init__(self, sampler: CausalSampler, bigrams: Bigrams) -> None:
        self._sampler = sampler
        self._bigrams = bigrams
        self._acceptance = Acceptance()
        self._lookup = PromptLookup()
        self._guesses: list[Guess] = []  # for the tokens that follow the text
        self._checked = 0  # how many guesses of the same masks the text has already met

    def tree_of(self, tokens: list[int], room: int, slots: int) -> DraftNode:
        """The best tree of that many slots. Nothing in it lies more than `room` places past the text."""
        root = DraftNode((), 1.0)
        nodes = self._likeliest_nodes(root, tokens, room, slots, LEAST_CHANCE)
        additions = self._ranked(root, nodes, room, self._mask_worths())
        sizes = accumulate(map(self._slots_of, additions))
        return _grown(
            root, [addition for addition, size in zip(additions, sizes, strict=True) if size <= slots]
        )

    def usual_tree(self, tokens: list[int], room: int, sizes: TreeSizes) -> DraftNode:
        """Of one of those sizes, or the root alone if nothing is worth drafting."""
        root = DraftNode((), 1.0)
        chances = self._lookup.chances(tokens, min(room, CONFIDENT_TOKENS)) if sizes.long else []
        if len(chances) == CONFIDENT_TOKENS and math.prod(chances) >= CONFIDENT:
            return self.tree_of(tokens, room, sizes.long)
        if sizes.usual and self._sampler.masks and not self._acceptance.is_resting:
            return self.tree_of(tokens, room, sizes.usual)
        is_worth_it = bool(chances) and chances[0] >= WORTH_A_TREE
        nodes = self._likeliest_nodes(root, tokens, room, sizes.usual * is_worth_it, LEAST_CHANCE)
        return _grown(root, [(node, 0) for node in nodes])

    def slots(self, root: DraftNode, mask: int) -> tuple[list[TreeSlot], list[tuple[DraftNode, int]]]:
        """The tree below the root, and each slot's node and its number among that node's masks, or 0."""
        slots: list[TreeSlot] = []
        owners: list[tuple[DraftNode, int]] = []
        attention = self._sampler.mask_attention

        def add_below(node: DraftNode) -> None:
            for token, child in node.children.items():
                at = len(slots)
                slots.append(TreeSlot(token, len(child.path), at, at + 1))
                owners.append((child, 0))
                add_below(child)
                slots[at] = slots[at]._replace(closes=len(slots))
            first = len(slots)
            for at in range(first, first + node.masks):
                opens = first if attention == "block" else at
                closes = at + 1 if attention == "alone" else first + node.masks
                slots.append(TreeSlot(mask, len(node.path) + at - first + 1, opens, closes, is_mask=True))
                owners.append((node, at - first + 1))

        add_below(root)
        return slots, owners

    def learn(self, tokens: list[int]) -> None:
        """The text has a new last token."""
        self._lookup.learn(tokens)
        self._acceptance.pass_token()
        if self._guesses:
            guess = self._bigrams.corrected(self._guesses.pop(0), before=tokens[-2])
            self._acceptance.count(self._checked, guess, tokens[-1])
            self._checked += 1
            if tokens[-1] not in guess:
                self._guesses = []

    def leave_at(self, node: DraftNode) -> None:
        """The text has left the tree at this node, whose masks know what may follow."""
        self._guesses = [dict(zip(map(int, found[::2]), found[1::2], strict=True)) for found in node.guesses]
        self._checked = 0

    def _likeliest_nodes(
        self, root: DraftNode, tokens: list[int], room: int, most: int, least: float
    ) -> list[DraftNode]:
        """By falling chance, so each comes after its parent."""
        nodes: list[DraftNode] = []
        frontier: list[tuple[float, int, DraftNode]] = []
        node = root
        numbers = count()
        while len(nodes) < most:
            for token, chance in (
                self._next_tokens(tokens, node.path).items() if len(node.path) < room else ()
            ):
                if node.chance * chance >= least:
                    child = DraftNode((*node.path, token), node.chance * chance, node)
                    heapq.heappush(frontier, (-child.chance, next(numbers), child))
            if not frontier:
                break
            node = heapq.heappop(frontier)[2]
            nodes.append(node)
        return nodes

    def _next_tokens(self, tokens: list[int], path: tuple[int, ...]) -> Guess:
        """Their chances, if the path is right. The two sources count as independent witnesses."""
        depth = len(path)
        chances = {}
        if depth < len(self._guesses):
            guess = self._bigrams.corrected(self._guesses[depth], before=(path or tokens)[-1])
            scale = min(self._acceptance.trust(depth), SUREST / max(sum(guess.values()), 1e-9))
            chances = {token: scale * chance for token, chance in guess.items()}
        token, rate = self._lookup.guess(tokens, path)
        if rate:
            # Lookup is mostly right where the masks agree, so their silence counts against it.
            if chances and token not in chances:
                rate *= 1 - sum(chances.values())
            elif chances:
                rate *= min(1.0, 0.25 + 2 * chances[token])
            chances = {other: chance * (1 - rate) for other, chance in chances.items()}
            chances[token] = chances.get(token, 0.0) + rate
        return chances

    def _mask_worths(self) -> list[float]:
        """The tokens that each further mask adds to the next pass, if the text leaves at its node."""
        return list(accumulate(map(self._acceptance.rate, range(self._sampler.masks)), mul))

    def _ranked(
        self, root: DraftNode, nodes: list[DraftNode], room: int, worths: list[float]
    ) -> list[Addition]:
        """Nodes and masks, by the tokens that each of their slots should bring."""
        leaving = {node: node.chance for node in (root, *nodes)}
        for node in nodes[: len(nodes) // 2 + 1]:  # about as many as will be in the tree
            assert node.parent is not None
            leaving[node.parent] -= node.chance
        ranked: list[tuple[float, Addition]] = [(node.chance, (node, 0)) for node in nodes]
        for node, chance in leaving.items():
            fitting = worths[: max(0, room - 1 - len(node.path))]
            if self._sampler.mask_attention != "block":
                ranked += [(chance * worth, (node, masks)) for masks, worth in enumerate(fitting, 1)]
            elif worths and fitting == worths:  # they were trained to have each other
                ranked.append((chance * sum(worths) / len(worths), (node, len(worths))))
        return [addition for _, addition in sorted(ranked, key=lambda entry: -entry[0])]

    def _slots_of(self, addition: Addition) -> int:
        return max(1, addition[1]) if self._sampler.mask_attention == "block" else 1


def _grown(root: DraftNode, additions: list[Addition]) -> DraftNode:
    for node, masks in additions:
        if masks:
            node.masks = masks
        elif node.parent is not None:
            node.parent.children[node.path[-1]] = node
    return root
