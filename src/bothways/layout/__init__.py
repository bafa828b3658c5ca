"""What each token may see and what it must predict. Tensors only: no model, no text."""

from bothways.layout.causal import causal
from bothways.layout.conditional import conditional
from bothways.layout.core import NO_TARGET, Layout
from bothways.layout.tree import ROOT, tree

__all__ = ["NO_TARGET", "ROOT", "Layout", "causal", "conditional", "tree"]
