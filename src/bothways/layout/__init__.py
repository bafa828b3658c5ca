"""What each token may see and what it must predict. Tensors only: no model, no text."""

from bothways.layout.blocks import block_of, blocks
from bothways.layout.causal import causal
from bothways.layout.conditional import after_copies, conditional, copies
from bothways.layout.core import NO_TARGET, Layout
from bothways.layout.masked import masked
from bothways.layout.merging import Merged, merged
from bothways.layout.permuted import permuted
from bothways.layout.tree import ROOT, tree

__all__ = [
    "NO_TARGET",
    "ROOT",
    "Layout",
    "Merged",
    "after_copies",
    "block_of",
    "blocks",
    "causal",
    "conditional",
    "copies",
    "masked",
    "merged",
    "permuted",
    "tree",
]
