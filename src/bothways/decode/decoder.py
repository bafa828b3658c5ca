"""What every job on one model shares."""

from dataclasses import dataclass
from typing import Any

from bothways import limits
from bothways.decode.tree import TokenTree
from bothways.model.check import layout_refusal
from bothways.model.network import Network
from bothways.model.vocabulary import Vocabulary

PROBE = "One dog barked at the moon all night."


@dataclass
class Decoder:
    network: Network
    vocabulary: Vocabulary
    window: int  # the most tokens that one text may have, the beginning-of-text token included
    expected_tokens: int = 0  # a rough total of the work asked for so far, for a progress bar

    @classmethod
    def checked(cls, model: Any, tokenizer: Any, window: int | None = None) -> "Decoder":
        """Wrap a model, after finding out whether it runs layouts or needs plain passes."""
        network = Network(model)
        vocabulary = Vocabulary(tokenizer, network.config)
        if window is None:
            window = min(network.context or limits.DEFAULT_WINDOW, limits.DEFAULT_WINDOW)
        limits.check_range(
            "window", window, limits.SMALLEST_WINDOW, network.context or limits.TEXT_CHARACTERS
        )
        # The numbered tokens make up the length if a tiny vocabulary cannot spell the sentence.
        assorted = dict.fromkeys(
            [vocabulary.bos, *vocabulary.encode(PROBE).tokens, *range(min(8, vocabulary.size))]
        )
        network.refusal = layout_refusal(network, ([*assorted] * 8)[:8])
        return cls(network, vocabulary, window)

    def new_tree(self) -> TokenTree:
        return TokenTree(self.vocabulary.bos)
