"""Getting a run ready for its loop: a new one, or one that goes on from a checkpoint."""

import os
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from bothways import __version__, limits
from bothways.corpus.generated import Generated, generator_of
from bothways.corpus.sources import Corpus
from bothways.corpus.store import RowStore
from bothways.decode.decoder import blank_example
from bothways.errors import BothwaysError
from bothways.methods import Example, Method, described, restored
from bothways.methods.adapting import adapt
from bothways.methods.method import Decoding
from bothways.model.check import checked_network
from bothways.model.fresh import SIZES, fresh_model, fresh_tokenizer
from bothways.model.loading import load_tokenizer, quiet
from bothways.model.memory import require_memory
from bothways.model.network import Network
from bothways.model.opening import Opened, open_checkpoint, open_model
from bothways.model.vocabulary import Vocabulary
from bothways.report.messages import Messages
from bothways.runs import storage
from bothways.runs.folder import Checkpoint, RunFolder
from bothways.runs.record import OWN_BASE, Record
from bothways.settings.training import TrainSettings
from bothways.training.cluster import Cluster
from bothways.training.learner import bytes_a_row
from bothways.training.request import Request
from bothways.training.rows import tokenise

LIBRARIES = ("torch", "transformers", "peft", "accelerate")


@dataclass(frozen=True)
class Ready:
    model: Any
    settings: TrainSettings
    method: Method
    vocabulary: Vocabulary
    mask: int | None

    @property
    def blank(self) -> Example:
        return blank_example(self.vocabulary, self.mask)


def begin(request: Request, cluster: Cluster, messages: Messages) -> Ready:
    """A model or a corpus that is refused leaves nothing in the folder, so the run can be tried again."""
    settings, run = request.settings, request.run
    torch.manual_seed(settings.seed)
    opened = _starting_point(settings, cluster, messages)
    model, tokenizer = opened.model, opened.tokenizer
    method, mask = adapt(opened, request.method, is_pretrained=not settings.is_fresh)
    network, vocabulary = checked_network(model, tokenizer)
    network.require_layouts()
    settings = _within_context(request, method, network)
    _check_memory(settings, method, network, cluster)
    for term in method.terms():
        term.check(network)

    def write() -> None:
        storage.discard(run.tokens_folder)
        with storage.whole_folder(run.tokens_folder) as tokens:
            corpus = tokenise(tokens, settings, vocabulary, messages, method.needs_graphs)
            is_folder = not settings.is_fresh and Path(opened.source).is_dir()
            Record(
                method=described(method),
                settings=asdict(settings),
                base=None if settings.is_fresh else opened.source,
                base_from_run=os.path.relpath(opened.source, run.path.resolve()) if is_folder else None,
                base_revision=getattr(model.config, "_commit_hash", None),
                window=_window(method.plain, settings, opened.record),
                mask_token=mask,
                embedding_rows=model.get_input_embeddings().num_embeddings,
                corpus=corpus,
                versions={"bothways": __version__} | {name: version(name) for name in LIBRARIES},
            ).write(run.record_file)
        storage.discard(run.tokenizer_folder)
        with storage.whole_folder(run.tokenizer_folder) as folder, quiet():
            tokenizer.save_pretrained(folder)
            model.config.save_pretrained(folder)
        storage.discard(run.path / OWN_BASE)
        if settings.is_adapter and RunFolder.holding(Path(opened.source)) is not None:
            run.adopt_base(Checkpoint(Path(opened.source)))

    cluster.on_first(write)
    if settings.is_adapter:
        from bothways.training.lora import with_adapter

        model = with_adapter(model, settings.rank, mask)
    return Ready(model, settings, method, vocabulary, mask)


def go_on(request: Request, checkpoint: Checkpoint, cluster: Cluster, messages: Messages) -> Ready:
    settings, run, record = request.settings, request.run, request.run.record()
    model = open_checkpoint(run, checkpoint, *_placement(settings, cluster))
    vocabulary = Vocabulary(load_tokenizer(run.tokenizer_folder), model.config.get_text_config(decoder=True))

    def write() -> None:
        same_names = all(
            list(getattr(settings, name)) == record.settings[name] for name in ("data", "validation")
        )
        if not same_names or len(RowStore(run.tokens_folder / "train")) != record.corpus["rows"]:
            with storage.whole_folder(run.tokens_folder) as tokens:
                found = tokenise(tokens, settings, vocabulary, messages, request.method.needs_graphs)
                if any(found[key] != record.corpus.get(key, 0) for key in ("checksum", "graphs_checksum")):
                    raise BothwaysError(
                        f"{run.path} was trained on other text than {Corpus(settings).name} holds now; "
                        f"give the same data, or start a new run from it with -m {run.path}."
                    )
                storage.discard(run.tokens_folder)
        replace(record, settings=asdict(settings)).write(run.record_file)

    cluster.on_first(write)
    return Ready(model, settings, request.method, vocabulary, record.mask_token)


def _starting_point(settings: TrainSettings, cluster: Cluster, messages: Messages) -> Opened:
    if not settings.is_fresh:
        opened = open_model(settings.model, *_placement(settings, cluster))
        if hasattr(opened.model, "peft_config"):
            raise BothwaysError(f"{settings.model} is an adapter; merge it first, as `bothways export` does.")
        return opened
    size, is_stg = SIZES[settings.model], all(generator_of(name) == "stg" for name in settings.data)
    whole_words, texts = is_stg if settings.whole_words is None else settings.whole_words, settings
    if whole_words and is_stg:  # a field that only the shifted test has must be one token too
        shifted = (Generated.read(name).drawn("ood").named("train") for name in settings.data)
        texts = replace(settings, data=(*settings.data, *shifted))
    with messages.waiting("learning a tokenizer"):
        tokenizer = cluster.on_first(
            lambda: fresh_tokenizer(
                Corpus(texts).sample(settings.corpus_tokens),
                settings.vocabulary_size or size.vocabulary,
                whole_words,
            )
        )
    model = fresh_model(size, tokenizer, settings.length, settings.seed)
    return Opened(model.to(cluster.device), tokenizer, None, settings.model)


def _within_context(request: Request, method: Method, network: Network) -> TrainSettings:
    """A default length gives way to a short context, and a chosen one is refused."""
    settings = request.settings
    longest = settings.length if network.context is None else network.context - 1 - method.plain.overhang
    if settings.length > longest:
        if "length" in request.chosen or longest < limits.SMALLEST_WINDOW:
            raise BothwaysError(
                f"The model's context is {network.context:,} tokens; give a --length up to {longest:,}."
            )
        settings = replace(settings, length=longest)
    return settings


def _check_memory(settings: TrainSettings, method: Method, network: Network, cluster: Cluster) -> None:
    """A gradient and two moments for each weight that is trained, and about half of what one row may take."""
    shards = cluster.size if cluster.is_sharded else 1
    trained = 0 if settings.is_adapter else network.model.num_parameters() // shards
    needed = 12 * trained + bytes_a_row(network.config, method, settings) // 2
    cure = "use a smaller model or --length, LoRA, or --activation-checkpointing"
    require_memory(needed, cluster.device, "This training", cure)


def _window(method: Method, settings: TrainSettings, base: Record | None) -> int | None:
    """A pretrained model keeps its context if it keeps its attention. Any other knows only rows this long."""
    attention = Decoding() if base is None else restored(base.method).plain.decoding
    if settings.is_fresh or not (method.stays_causal or method.decoding.kind == attention.kind != "causal"):
        return settings.length + 1
    return None if base is None or base.window is None else max(base.window, settings.length + 1)


def _placement(settings: TrainSettings, cluster: Cluster) -> tuple[torch.device, torch.dtype, bool]:
    """What is trained stays in float32, whatever the arithmetic's precision. A frozen base need not."""
    return cluster.device, cluster.dtype if settings.is_adapter else torch.float32, settings.tuning == "qlora"
