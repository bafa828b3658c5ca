"""`train --dry-run`: the steps, slots and memory of a run, from its model's config and fake tensors.

Activations are measured by running the method's real loss on fake tensors. Where layers are alike, that is
done for two shallow models, and extended to the real depth. Weights, gradients and moments are counted. Fake
tensors have no values, so the load-time check runs on a tiny model of the same family.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bothways.corpora.chat import Chat
from bothways.devices import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS, free_memory, with_gradients
from bothways.engine.engine import blank_example
from bothways.errors import BothwaysError, first_line
from bothways.layout.compact import Ranges
from bothways.layout.core import Layout
from bothways.methods.base import Method
from bothways.methods.objective import Objective
from bothways.methods.registry import prepare_model
from bothways.model.description import Description, load_description
from bothways.model.formats import build_model, empty_model, quiet
from bothways.model.fresh import SIZES, fresh_config, fresh_tokenizer
from bothways.model.gated_lora import gate_adapter
from bothways.model.head import LogitScaling
from bothways.model.hooks import decoder_layers
from bothways.model.load import LoadedModel
from bothways.model.precision import choose_dtype
from bothways.model.runner import ModelRunner
from bothways.model.support import check_layout_support
from bothways.model.tiny import tiny_model
from bothways.model.tokenizer import Tokenizer
from bothways.report.progress import Reporter
from bothways.results import DryRunResult
from bothways.settings.data import OWN_SAMPLES
from bothways.settings.train import DryRunSettings, TrainSettings
from bothways.startup import launched_processes
from bothways.training.budget import Budget
from bothways.training.defaults import ModelFacts, text_of
from bothways.training.job import TrainJob
from bothways.training.loader import lay_out
from bothways.training.memory import USABLE_SHARE, fit_by_estimate, fit_by_trying, trial_rows
from bothways.training.rows import RowLoader, tokenise
from bothways.training.setup import check_starting_point, learned_tokenizer, room_needed
from bothways.training.step import MOMENT_BYTES, batch_of, checkpoint_activations

USUAL_GPU_BYTES = 80e9
FOUR_BIT_BYTES = 0.52  # with the scales of double quantisation
SAMPLED_ROWS = 32
TINY_VOCABULARY = 64


@dataclass(frozen=True)
class Machine:
    is_gpu: bool
    devices: int
    memory: float  # of each
    dtype: torch.dtype

    @classmethod
    def described(cls, asked: DryRunSettings, settings: TrainSettings) -> "Machine":
        """It has GPUs if they are asked for, whether or not this machine does."""
        has_gpu = torch.cuda.is_available()
        cpu = torch.device("cpu")
        is_gpu = bool(has_gpu or asked.devices or asked.device_memory)
        is_gpu = is_gpu if settings.device is None else settings.device.startswith("cuda")
        usual = (
            free_memory(cpu) if not is_gpu else torch.cuda.mem_get_info()[1] if has_gpu else USUAL_GPU_BYTES
        )
        return cls(
            is_gpu,
            asked.devices or launched_processes(),
            asked.device_memory * 1e9 if asked.device_memory else usual,
            choose_dtype(settings.precision or ("bfloat16" if is_gpu else None), cpu),
        )


class PeakMemory(TorchDispatchMode):
    """The most bytes at once in the tensors that operations make while it is active."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = self._now = 0
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known.update(
            leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)
        )
        result = operation(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._now += size
        self.peak = max(self.peak, self._now)


class FakeRunner(ModelRunner):
    """The output head is not checked, because fake tensors have no values."""

    def __init__(self, model: Any, is_gpu: bool) -> None:
        super().__init__(model)
        self._chunk_logits = GPU_CHUNK_LOGITS if is_gpu else CPU_CHUNK_LOGITS

    @property
    def chunk_rows(self) -> int:
        return max(1, self._chunk_logits // self.vocabulary_size)

    @cached_property
    def output_layer(self) -> nn.Module:
        return self.head()

    def head(self) -> nn.Module:
        return nn.Sequential(self.model.get_output_embeddings(), LogitScaling(self.config))


class FakeTraining:
    """A run's model with `depth` layers and no values, and its loss."""

    def __init__(self, job: TrainJob, described: Description, machine: Machine, depth: int) -> None:
        settings = job.settings
        config, hf_tokenizer, record = described
        self._machine = machine
        self._settings = settings
        self._shards = machine.devices if settings.fsdp else 1
        config = deepcopy(config)
        text = config.get_text_config(decoder=True)
        if depth != text.num_hidden_layers:
            if vars(text).get("layer_types"):
                text.layer_types = text.layer_types[:depth]
            text.num_hidden_layers = depth
        is_mixed = not settings.is_adapter and self._shards == 1
        with torch.device("meta"), quiet():
            model = build_model(config, torch.float32 if is_mixed else machine.dtype)
            loaded = LoadedModel(model, hf_tokenizer, record, settings.model)
            self.method = job.method
            mask = prepare_model(loaded, job.method)
            if settings.is_adapter:
                from bothways.training.lora import with_adapter

                model = with_adapter(model, settings, mask if self.method.plain.needs_mask else None)
            if self.method.adapts_only_copies:
                gate_adapter(model)
            self._model = model.train()
            self._runner = FakeRunner(model, machine.is_gpu)
            self._runner.is_sharded = self._shards > 1
            self._objective = Objective(self.method, self._runner)
        _make_fake(nn.ModuleList([model, self._objective.modules]))
        with _needing_no_values(), quiet():
            self.method.check_model(self._runner)
        self.tokenizer = Tokenizer(hf_tokenizer, text)
        self.blank = blank_example(self.tokenizer, mask)

    def activations(self, tokens: int, length: int, checkpointing: bool) -> int:
        checkpoint_activations(self._model, checkpointing)
        rows = trial_rows(tokens, length, self.method, self.blank)
        if self._machine.is_gpu:
            rows = [
                [(example, list(map(_with_full_attention, layouts))) for example, layouts in row]
                for row in rows
            ]
        batch = batch_of(rows, self._runner, self.blank)
        counts = [term.count(batch) for term in self._objective.terms]
        dtype = self._machine.dtype
        with PeakMemory() as tracker, self._runner.layout_attention(), quiet():
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                loss, _ = self._objective.loss(batch, counts, 0.0, Tensor.backward)
            del batch
            if loss.requires_grad:
                torch.autograd.backward(loss)
        return int(tracker.peak)

    def resident(self) -> dict[str, float]:
        """The bytes on each device that do not depend on the micro-batch."""
        layers = decoder_layers(self._model)
        size = self._machine.dtype.itemsize
        (frozen, trained) = _counts(self._model)
        (frozen_layer, trained_layer) = _counts(layers[0])
        of_terms = _counts(self._objective.modules)[1]
        saved = _counts(layers)[0] * (size - FOUR_BIT_BYTES) * (self._settings.tuning == "qlora")
        is_replicated = (
            self._machine.devices > self._shards and self.method.is_one_graph
        )  # DDP has buckets too
        # FSDP holds the embeddings and the head, a layer, and the next with the buffer that it arrives in.
        frozen_outer = frozen - _counts(layers)[0]
        trained_outer = trained - _counts(layers)[1]
        gathered = size * (frozen_outer + trained_outer + 3 * (frozen_layer + trained_layer))
        gathered += (size + 4) * (trained_outer + trained_layer)
        own_share = trained / self._shards + of_terms
        terms_buffers = sum(buffer.nbytes for buffer in self._objective.modules.buffers())
        return {
            "weights": (size * frozen - saved) / self._shards + 4 * own_share + terms_buffers,
            "gradients": 4 * own_share * (1 + is_replicated),
            "optimizer": MOMENT_BYTES * own_share,
            "gathered": gathered * (self._shards > 1),
        }


def _with_full_attention(layout: Layout) -> Layout:
    """Flex attention cannot run here. It keeps what flash attention does, whatever the ranges."""
    return layout if layout.ranges is None else layout.replace(sees=Ranges.of(0, [len(layout)] * len(layout)))


def _make_fake(modules: nn.Module) -> None:
    """Turn meta tensors into fake ones on the CPU, which unlike them take autocast and the fused kernels.

    The mode is not left active, so layouts stay real. Gradients exist already, as they do in accumulation.
    """
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = {}
        for real in (*modules.parameters(), *modules.buffers()):
            fakes[id(real)] = fake = torch.empty(
                real.shape, dtype=real.dtype, requires_grad=real.requires_grad
            )
            fake.grad = torch.empty_like(fake) if real.requires_grad else None
    for module in modules.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = fakes[id(tensor)]  # type: ignore[assignment]


def _counts(module: nn.Module) -> tuple[int, int]:
    """Of the weights that are frozen, and of those that are trained."""
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    return sum(parameter.numel() for parameter in module.parameters()) - trained, trained


@with_gradients()
def plan_training(job: TrainJob, asked: DryRunSettings, progress: bool) -> DryRunResult:
    machine = Machine.described(asked, job.settings)
    reporter = Reporter(quiet=not progress)
    with reporter.waiting("reading the model's config"):
        job, described = _with_description(job, machine, learned_tokenizer)
    job = job.knowing(longest_example=room_needed(job, described.config, described.tokenizer, reporter))
    job, fake, result = _fitted(job, described, machine, reporter)
    steps, slots = _steps_and_slots(job.settings, job.method, fake, reporter, job.may_cut)
    return replace(result, steps=steps, slots_per_step=slots)


@with_gradients()
def plan_without_data(job: TrainJob, asked: DryRunSettings) -> tuple[TrainJob, DryRunResult]:
    """The job as far as its model resolves it, and its memory. The steps and the slots are not counted."""
    machine = Machine.described(asked, job.settings)
    job, described = _with_description(job, machine, _stand_in_tokenizer)
    job, _, result = _fitted(job, described, machine, Reporter(quiet=True))
    return job, result


def _stand_in_tokenizer(settings: TrainSettings) -> Any:
    """As large as the one that would be learnt from the data."""
    size = settings.vocabulary_size or SIZES[settings.model].vocab_size
    return fresh_tokenizer((f"{number} {number}" for number in range(2 * size)), size)


def _fitted(
    job: TrainJob, described: Description, machine: Machine, reporter: Reporter
) -> tuple[TrainJob, FakeTraining, DryRunResult]:
    """The job with what its model decides, a fake of that model, and how it fits the machine."""
    if job.settings.is_fresh:  # its context follows the length
        described = _fresh_description(job.settings, described.tokenizer)
    config = described.config.get_text_config(decoder=True)
    with torch.device("meta"), quiet():
        facts = ModelFacts.of(empty_model(described.config), described.record)
    job = job.knowing(model=facts)
    method = job.method
    settings = job.settings
    depth = config.num_hidden_layers
    try:
        if _has_alike_layers(described.config):
            shallow, deeper = (FakeTraining(job, described, machine, layers) for layers in (1, 2))
        else:
            shallow = deeper = FakeTraining(job, described, machine, depth)
    except BothwaysError:  # a setting names a later layer
        shallow = deeper = FakeTraining(job, described, machine, depth)

    def at_full_depth(measure: Callable[[FakeTraining], float]) -> int:
        first = measure(shallow)
        return int(first + (depth - 1) * max(0.0, measure(deeper) - first))

    resident = {part: at_full_depth(lambda memory: memory.resident()[part]) for part in shallow.resident()}  # noqa: B023

    @cache
    def trial(tokens: int, checkpointing: bool) -> int:
        with _needing_no_values():
            used = at_full_depth(lambda memory: memory.activations(tokens, settings.length, checkpointing))
        return sum(resident.values()) + used

    rows = math.ceil(settings.batch_size / machine.devices)
    room = USABLE_SHARE * machine.memory
    with reporter.waiting("trying micro-batches"):
        if machine.is_gpu:
            fit = fit_by_trying(trial, method, settings, rows, room, is_fake=True)
        else:
            fit = fit_by_estimate(config, method, settings)
        micro_batches = settings.accumulation or math.ceil(rows / max(1, fit.rows))
        peak = trial(math.ceil(rows / micro_batches) * settings.length, fit.checkpointing)
    result = DryRunResult(
        method=method.name,
        model=settings.model,
        devices=machine.devices,
        length=settings.length,
        batch_size=settings.batch_size,
        lr=settings.lr or 0.0,
        steps=settings.steps,
        slots_per_step=0,
        micro_batches=micro_batches,
        activation_checkpointing=fit.checkpointing,
        memory=resident | {"activations": peak - sum(resident.values())},
        peak_memory=peak,
        device_memory=round(machine.memory),
        fits=fit.rows > 0 and peak <= room,
    )
    return job, shallow, result


@contextmanager
def _needing_no_values() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = f"This model or loss depends on values, which a dry run lacks ({first_line(error)})"
        raise BothwaysError(cause, "try a real run with --steps 1") from None


def _has_alike_layers(config: Any) -> bool:
    with torch.device("meta"), quiet():
        layers = decoder_layers(empty_model(config))
    return len({tuple(weight.shape for weight in layer.parameters()) for layer in layers}) == 1


def _require_layouts(config: Any) -> None:
    try:
        with quiet():
            runner = ModelRunner(tiny_model(config, TINY_VOCABULARY))
    except Exception as error:  # a config may refuse to shrink in any way
        cause = f"A dry run cannot tell whether this {config.model_type} model trains ({first_line(error)})"
        raise BothwaysError(cause, "try a real run with --steps 1") from None
    with quiet():
        runner.layout_error = check_layout_support(runner, list(range(3, 11)))
    runner.require_layouts()


def _with_description(
    job: TrainJob, machine: Machine, new_tokenizer: Callable[[TrainSettings], Any]
) -> tuple[TrainJob, Description]:
    """The job with what the machine and the tokenizer decide, and its model's description."""
    job = job.knowing(gpus=machine.devices if machine.is_gpu else 0)
    if job.settings.is_fresh:
        described = _fresh_description(job.settings, new_tokenizer(job.settings))
    else:
        described = _stored_description(job.settings.model)
    return job.knowing(has_chat_template=bool(described.tokenizer.chat_template)), described


def _stored_description(name: str) -> Description:
    described = load_description(name)
    check_starting_point(name, described.record)
    _require_layouts(described.config)
    return described


def _fresh_description(settings: TrainSettings, tokenizer: Any) -> Description:
    return Description(fresh_config(SIZES[settings.model], tokenizer, settings.length), tokenizer, None)


def _steps_and_slots(
    settings: TrainSettings, method: Method, fake: FakeTraining, reporter: Reporter, may_cut: bool
) -> tuple[int | None, int]:
    """Only a budget in epochs needs the whole corpus. Samples that are yet to be drawn fill their rows."""
    if OWN_SAMPLES in text_of(settings, method).data:
        [[(_, layouts)]] = trial_rows(settings.length, settings.length, method, fake.blank)
        rows = {"rows": (settings.corpus_tokens or 0) // settings.length, "held_out_rows": 0}
        return Budget(settings, {"sources": [rows]}).steps or None, sum(
            map(len, layouts)
        ) * settings.batch_size
    if settings.steps or settings.tokens or settings.minutes:
        enough = 2 * SAMPLED_ROWS * settings.length
        settings = settings.replace(corpus_tokens=min(enough, settings.corpus_tokens or enough))
    with TemporaryDirectory() as folder:
        chat = Chat.of_run(fake.tokenizer, None, settings.chat_template, settings.chat_template_kwargs)
        corpus = tokenise(Path(folder), settings, chat, reporter, method, may_cut=may_cut)
        loader = RowLoader(Path(folder), settings, corpus)
        laid_out = lay_out(loader.training(0, range(SAMPLED_ROWS)), method, fake.blank)
    slots = sum(len(layout) for row in laid_out for _, layouts in row for layout in layouts)
    return Budget(settings, corpus).steps, round(slots / SAMPLED_ROWS * settings.batch_size)
