"""What every job on one model shares."""

from dataclasses import dataclass, field

from bothways.decode.tree import TokenTree
from bothways.model.vocabulary import Vocabulary


@dataclass
class Meter:
    """Counts gaps, words and windows, so that one long text can show its progress."""

    done: int = 0
    total: int = 0


@dataclass
class Decoder:
    vocabulary: Vocabulary
    window: int  # the most tokens that one text may have, the beginning-of-text token included
    runs_layouts: bool
    meter: Meter = field(default_factory=Meter)

    def new_tree(self) -> TokenTree:
        return TokenTree(self.vocabulary.bos)
