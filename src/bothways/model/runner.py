"""The model runner: a transformers model as a function from layouts to logits.

Several families silently ignore custom attention masks or position ids. So every model is checked when it is
loaded, and one that fails runs only its own causal forward pass.
"""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bothways.errors import BothwaysError, first_line
from bothways.layout.builders import tree_layout
from bothways.layout.core import Layout, packed_slots
from bothways.model import attention
from bothways.model.attention import AttentionMetadata, SequenceInput
from bothways.model.cpu import Packing, WeightPacker
from bothways.model.device import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS, to_device
from bothways.model.hooks import LogitScaling, declared_scaling, stopping_before_head, trace_head
from bothways.model.kv_cache import KVPool
from bothways.model.paged import BatchShape, PagedBatch, PagedMetadata
from bothways.model.precision import Widened
from bothways.model.tokenizer import Tokenizer

NOT_A_NUMBER = "The model's output is not a number", "use --dtype float32, or check its weights"

# The attention implementation is swapped for the length of a forward pass, and two runners may share a model.
_PASS_LOCK = threading.RLock()
PROBE = "One dog barked at the moon all night."
# Steps of both signs, so that a bias by slot distance or a convolution over slots must show.
SHUFFLE = [5, 2, 7, 0, 4, 1, 6, 3]


class ModelRunner:
    """Runs forward passes on a model, and restores its attention implementation after each one."""

    def __init__(self, model: Any) -> None:
        attention.register()
        self.model = model
        self.forward = model  # or a wrapper, which widens its weights or spans processes
        self.config = model.config.get_text_config(decoder=True)
        self.context = context_length(self.config)
        self.layout_error: str | None = None  # why layouts cannot run here, if the load-time check says so
        self.tokens_run = 0
        self.is_sharded = False  # by FSDP, so that every rank must make each forward and backward pass
        self.packer: WeightPacker | None = None  # only if we loaded the model, and so may change its layers
        # Linear layers have no dropout, and holding them would keep those that get replaced.
        self._modules = [module for module in model.modules() if not isinstance(module, torch.nn.Linear)]
        unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._slices_logits = "logits_to_keep" in inspect.signature(unwrapped.forward).parameters

    def widen(self) -> None:
        """From now on, compute in float32 whatever the precision of the weights."""
        self.forward = Widened(self.model)

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the arithmetic."""
        return torch.float32 if isinstance(self.forward, Widened) else self.model.dtype

    def _in_own_precision(self, module: nn.Module) -> nn.Module:
        return Widened(module) if isinstance(self.forward, Widened) else module

    @property
    def device(self) -> torch.device:
        # Not by its `weight`, which with a trained mask token is a fresh copy of the whole table.
        device: torch.device = next(self.model.get_input_embeddings().parameters()).device
        return device

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.vocab_size)

    @property
    def chunk_rows(self) -> int:
        """How many predictions have logits at once in a loss."""
        logits = GPU_CHUNK_LOGITS if self.device.type == "cuda" else CPU_CHUNK_LOGITS
        return max(1, logits // self.vocabulary_size)

    def pack_weights(self, wanted: Packing, small_passes: int = 0) -> None:
        if self.packer is not None:
            with _PASS_LOCK:
                self.packer.pack(wanted, small_passes)

    def head(self) -> nn.Module:
        """The modules that turn the last layer's hidden states into logits."""
        with self.inference():
            head = trace_head(self.model, self._probe, LogitScaling(self.config))
        if head is None:
            raise BothwaysError(
                f"{self.config.model_type} models change their logits after the head", "use renormalise=head"
            )
        return self._in_own_precision(head)

    @cached_property
    def output_layer(self) -> nn.Module | None:
        """It turns the states of `run_to_states` into logits. None if only the model's own forward can."""
        with self.inference():
            scaling = declared_scaling(self.model, self._probe) if self._slices_logits else None
        if scaling is None:
            return None
        return self._in_own_precision(nn.Sequential(self.model.get_output_embeddings(), scaling))

    def _probe(self) -> Tensor:
        """Any three predictions, by whichever attention function is installed."""
        if self.config._attn_implementation_internal == attention.NAME:
            return self.run(AttentionMetadata([SequenceInput(tree_layout([0, 1, 2], [0, 1, 2], [-1, 0, 1]))]))
        return self.run_plain([[0, 1, 2]], [range(3)])

    def require_causal(self, purpose: str) -> None:
        """Refuse a masked model, which this is not."""

    def require_layouts(self) -> None:
        self.require_causal("run layouts")
        if self.layout_error is not None:
            raise BothwaysError(
                f"{self.config.model_type} models cannot run layouts ({self.layout_error})",
                "they can fill, score and generate, and the rest needs another model",
            )

    def require_position(self, position: int) -> None:
        if self.context is not None and position >= self.context:
            raise BothwaysError(f"The model's context is {self.context:,} tokens", "use a shorter text")

    def run(self, metadata: AttentionMetadata) -> Tensor:
        """Logits [predictions, vocabulary] for the predicting slots of each layout in turn."""
        self.require_layouts()
        layouts = [sequence.layout for sequence in metadata.sequences]
        positions = torch.cat([layout.positions for layout in layouts])
        self.require_position(int(positions.max()))
        rows = to_device(packed_slots(layouts), self.device)
        self.tokens_run += len(rows)
        with self.layout_attention():
            logits: Tensor = self.forward(
                input_ids=to_device(torch.cat([layout.tokens for layout in layouts])[None], self.device),
                position_ids=to_device(positions[None], self.device),
                use_cache=False,
                return_dict=True,
                metadata=metadata,
                **({"logits_to_keep": rows} if self._slices_logits else {}),
            ).logits[0]
        return logits if self._slices_logits else logits.index_select(0, rows)

    def run_to_states(self, metadata: AttentionMetadata) -> Tensor:
        """The same, but only as far as the input of `output_layer` [predictions, width]."""
        with stopping_before_head(self.model) as states:
            self.run(metadata)
        return states[0]

    def run_paged(self, batch: PagedBatch, pool: KVPool) -> Tensor:
        """Logits for the batch's rows. Call it within `layout_attention`."""
        values = to_device(batch.values, self.device)
        copies = None if batch.copies is None else to_device(batch.copies, self.device)
        return self.paged_logits(batch.shape, values, pool.layers, 1 + pool.capacity, copies)

    def paged_logits(
        self,
        shape: BatchShape,
        values: Tensor,
        layers: list[Tensor],
        pages: int,
        copies: Tensor | None = None,
    ) -> Tensor:
        """The part of that which runs on the device. It depends on nothing else, so it can be recorded."""
        metadata = PagedMetadata(shape, values, layers, pages, copies)
        given = metadata.inputs
        logits: Tensor = self.forward(
            input_ids=given.tokens[None],
            position_ids=given.positions[None],
            use_cache=False,
            return_dict=True,
            metadata=metadata,
            **({"logits_to_keep": given.rows} if self._slices_logits else {}),
        ).logits[0]
        return logits if self._slices_logits else logits.index_select(0, given.rows)

    def run_plain(self, texts: Sequence[Sequence[int]], wanted: Sequence[Sequence[int]]) -> Tensor:
        """Logits at the wanted (increasing) indices of each text, by the model's own causal attention."""
        # Padding goes on the right, where no causal model attends to it, so it needs no mask.
        tokens = torch.zeros(len(texts), max(map(len, texts)), dtype=torch.long)
        keep = torch.zeros_like(tokens, dtype=torch.bool)
        for row, (text, indices) in enumerate(zip(texts, wanted, strict=True)):
            tokens[row, : len(text)] = torch.tensor(text)
            keep[row, list(indices)] = True
        self.tokens_run += int(keep.sum())
        tokens, keep = tokens.to(self.device), keep.to(self.device)
        # The model applies its own head: several families scale or cap what comes out of it.
        with _PASS_LOCK:
            logits: Tensor = self.forward(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                use_cache=False,
                return_dict=True,
                **({"logits_to_keep": keep} if self._slices_logits else {}),
            ).logits
        return logits.reshape(-1, logits.shape[-1]) if self._slices_logits else logits[keep]

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No gradients and no dropout, even on a model that its owner is in the middle of training."""
        with _PASS_LOCK, torch.no_grad():
            training = [module for module in self._modules if module.training]
            for module in training:
                module.training = False
            try:
                yield
            finally:
                for module in training:
                    module.training = True

    @contextmanager
    def layout_attention(self) -> Iterator[None]:
        """Use our attention function.

        Hold it through backward too, since checkpointed layers run again there.
        """
        with _PASS_LOCK:
            native = self.config._attn_implementation_internal
            self.config._attn_implementation_internal = attention.NAME
            try:
                yield
            finally:
                self.config._attn_implementation_internal = native


def context_length(config: Any) -> int | None:
    """How many positions the model handles, or None if it sets no limit."""
    names = ("max_position_embeddings", "max_seq_len", "context_length")
    declared = next((getattr(config, name) for name in names if getattr(config, name, None)), None)
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original context longrope rescales every position, so a text would score differently
    # beside a longer one.
    if rope.get("rope_type") == "longrope":
        declared = rope.get("original_max_position_embeddings") or declared
    return int(declared) if declared is not None and declared > 0 else None


def checked_runner(model: Any, hf_tokenizer: Any) -> tuple[ModelRunner, Tokenizer]:
    """Wrap a model and its tokenizer, and find out whether it runs layouts."""
    runner = ModelRunner(model)
    tokenizer = Tokenizer(hf_tokenizer, runner.config, getattr(model, "generation_config", None))
    check_runner(runner, tokenizer)
    return runner, tokenizer


def check_runner(runner: ModelRunner, tokenizer: Tokenizer) -> None:
    # The numbered tokens make up the length if a tiny vocabulary cannot encode the sentence.
    assorted = dict.fromkeys([tokenizer.bos, *tokenizer.encode(PROBE).tokens, *range(min(8, tokenizer.size))])
    runner.layout_error = check_layout_support(runner, ([*assorted] * 8)[:8])


def check_layout_support(runner: ModelRunner, probe: list[int]) -> str | None:
    """Why this model cannot run layouts, or None if it can. `probe` is eight assorted tokens."""
    half = len(probe) // 2
    other_ending = probe[:half] + probe[half:][::-1]
    with runner.inference():
        native, other = runner.run_plain([probe, other_ending], [range(len(probe))] * 2).split(len(probe))
    if not native.isfinite().all():
        raise BothwaysError(*NOT_A_NUMBER)
    if not _close(other[:half], native[:half], runner):
        raise BothwaysError(
            f"This {runner.config.model_type} model attends to later tokens, as a masked model does",
            "use a causal one",
        )

    causal = tree_layout(probe, range(len(probe)), range(-1, len(probe) - 1))
    order = torch.tensor(SHUFFLE)
    shuffled = Layout(
        causal.tokens[order],
        causal.positions[order],
        causal.sees[order][:, order],
        causal.slots,
        causal.targets,
        causal.weights,
    )
    metadata = AttentionMetadata([SequenceInput(causal), SequenceInput(shuffled)])
    with runner.inference():
        try:
            in_order, out_of_order = runner.run(metadata).split(len(probe))
        except Exception as error:  # a model may fail in any way on an attention function it does not expect
            return f"its forward pass rejects them: {first_line(error)}"

    if len(metadata.windows) != runner.config.num_hidden_layers:
        return "not every layer uses the attention function"
    if _unreported_window(runner, metadata):
        return "its layers do not report their attention window"
    if not _close(in_order, native, runner):
        return "a causal layout does not give its own logits"
    if not _close(out_of_order, native[order.to(native.device)], runner):
        return "it depends on the order of the slots"
    return None


def _unreported_window(runner: ModelRunner, metadata: AttentionMetadata) -> bool:
    """A short probe cannot reach a window, so compare what the layers asked for with the config."""
    config = runner.config
    kinds = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None)
    declared = [
        {"sliding_attention": window, "chunked_attention": getattr(config, "attention_chunk_size", None)}.get(
            kind
        )
        for kind in kinds or ["sliding_attention"] * len(metadata.windows)
    ]
    return any(
        size and size != reported and size < (runner.context or torch.inf)
        for size, reported in zip(declared, metadata.windows, strict=False)
    )


def _close(ours: Tensor, native: Tensor, runner: ModelRunner) -> bool:
    """Within rounding, measured against how much the logits vary at all."""
    # A GPU may be set to run float32 matmuls in TF32.
    tolerance = 0.1 if torch.finfo(runner.dtype).bits < 32 else 5e-4 if native.is_cpu else 1e-2
    ours, native = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (ours, native))
    return bool((ours - native).norm() <= native.norm() * tolerance)
