"""The load-time check: does this model really do what a layout says?

Several families ignore custom masks or positions without a word, so we test rather than trust.
"""

from typing import Any

import torch
from torch import Tensor

from bothways import layout
from bothways.errors import BothwaysError, first_line
from bothways.layout import Layout
from bothways.model.attention import Plan, Segment
from bothways.model.network import NOT_A_NUMBER, Network
from bothways.model.vocabulary import Vocabulary

PROBE = "One dog barked at the moon all night."
# Steps of both signs, so that a bias by slot distance or a convolution over slots must show.
SHUFFLE = [5, 2, 7, 0, 4, 1, 6, 3]


def checked_network(model: Any, tokenizer: Any) -> tuple[Network, Vocabulary]:
    """Wrap a model and its tokenizer, and find out whether it runs layouts."""
    network = Network(model)
    vocabulary = Vocabulary(tokenizer, network.config)
    # The numbered tokens make up the length if a tiny vocabulary cannot spell the sentence.
    assorted = dict.fromkeys(
        [vocabulary.bos, *vocabulary.encode(PROBE).tokens, *range(min(8, vocabulary.size))]
    )
    network.refusal = layout_refusal(network, ([*assorted] * 8)[:8])
    return network, vocabulary


def layout_refusal(network: Network, probe: list[int]) -> str | None:
    """Why this model cannot run layouts, or None if it can. `probe` is eight assorted tokens."""
    half = len(probe) // 2
    other_ending = probe[:half] + probe[half:][::-1]
    with network.inferring():
        native, other = network.run_plain([probe, other_ending], [range(len(probe))] * 2).split(len(probe))
    if not native.isfinite().all():
        raise BothwaysError(NOT_A_NUMBER)
    if not _close(other[:half], native[:half], network):
        raise BothwaysError(f"This {network.config.model_type} model sees later tokens; use a causal one.")

    causal = layout.tree(probe, range(len(probe)), range(-1, len(probe) - 1))
    order = torch.tensor(SHUFFLE)
    shuffled = Layout(
        causal.tokens[order],
        causal.positions[order],
        causal.sees[order][:, order],
        causal.slots,
        causal.targets,
        causal.weights,
    )
    plan = Plan([Segment(causal), Segment(shuffled)])
    with network.inferring():
        try:
            in_order, out_of_order = network.run(plan).split(len(probe))
        except Exception as error:  # a model may fail in any way on an attention function it does not expect
            return f"its forward pass rejects them: {first_line(error)}"

    if len(plan.windows) != network.config.num_hidden_layers:
        return "not every layer uses the attention function"
    if _unreported_window(network, plan):
        return "its layers do not report their attention window"
    if not _close(in_order, native, network):
        return "a causal layout does not give its own logits"
    if not _close(out_of_order, native[order.to(native.device)], network):
        return "it depends on the order of the slots"
    return None


def _unreported_window(network: Network, plan: Plan) -> bool:
    """A short probe cannot reach a window, so compare what the layers asked for with the config."""
    config = network.config
    kinds = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None)
    declared = [
        {"sliding_attention": window, "chunked_attention": getattr(config, "attention_chunk_size", None)}.get(
            kind
        )
        for kind in kinds or ["sliding_attention"] * len(plan.windows)
    ]
    return any(
        size and size != reported and size < (network.context or torch.inf)
        for size, reported in zip(declared, plan.windows, strict=False)
    )


def _close(ours: Tensor, native: Tensor, network: Network) -> bool:
    """Within rounding, measured against how much the logits vary at all."""
    # A GPU may be set to round float32 products to 10 bits.
    tolerance = 0.1 if torch.finfo(network.model.dtype).bits < 32 else 5e-4 if native.is_cpu else 1e-2
    ours, native = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (ours, native))
    return bool((ours - native).norm() <= native.norm() * tolerance)
