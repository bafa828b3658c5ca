"""The Python interface: `load` and the model that it returns, `train`, `evaluate`, `compare` and the rest.

Each call imports what it uses, so that filling one gap does not wait for the trainer.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import bothways.report.display  # noqa: F401 (it teaches the results to show themselves)
from bothways.errors import BothwaysError, attempt, unwrap
from bothways.files.conversation import Conversation, is_message_list, read_prompt
from bothways.files.opening import InputFile
from bothways.files.rows import is_data_frame
from bothways.fill.markup import read_template
from bothways.llm import LLM
from bothways.methods.base import Method
from bothways.model.precision import Widening, WideningAroundMatmuls, is_narrow, rounds_matmuls
from bothways.model.tokenizer_files import warn_if_not_as_published
from bothways.report.progress import Reporter
from bothways.results import (
    AnnotateResult,
    AttentionResult,
    ComparePlanResult,
    CompareResult,
    CorrectResult,
    DryRunResult,
    EvalResult,
    FillResult,
    GenerateResult,
    PerturbationResult,
    ScoreResult,
    SpectrumResult,
    TrainResult,
)
from bothways.settings.annotate import NOT_FOR_GRAPHS, AnnotateSettings
from bothways.settings.correct import CorrectSettings
from bothways.settings.data import DataName
from bothways.settings.evaluate import CompareSettings, TextTaskSettings
from bothways.settings.files import FillColumns, ScoreColumns
from bothways.settings.fill import DEFAULT_EFFORT, FillSettings
from bothways.settings.generate import GenerateSettings
from bothways.settings.inspect import AttentionSettings, PerturbationSettings, SpectrumSettings
from bothways.settings.model import DEFAULT_MODEL, FASTEST, ModelSettings
from bothways.settings.options import accepts, plain, validated
from bothways.settings.score import ScoreSettings
from bothways.settings.train import DryRunSettings, ExportSettings, TrainSettings
from bothways.startup import without_collection
from bothways.tables.many import TEXT, cells_of, results_of
from bothways.tables.read import read_corrected_pairs, read_kept_words
from bothways.tables.tasks import CorrectTable, FillTable, GenerateTable, ScoreTable, TableTask, score_table

if TYPE_CHECKING:
    from pandas import DataFrame

    from bothways.generate.request import Written


Paths = str | Path | Sequence[str | Path]
Data = Paths | Iterable[Any]  # or rows, or a list of several sources
Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]


class LanguageModel:
    """A language model that uses context on both sides. Get one from `bothways.load`."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.name = llm.name

    @property
    def window(self) -> int:
        """The most tokens attended to at once. Longer texts are read in windows."""
        return self._llm.window

    @property
    def runs_layouts(self) -> bool:
        """False if the model failed the load-time check, and so uses slower plain causal passes."""
        return self._llm.runner.layout_error is None

    @property
    def method(self) -> str | None:
        """The method that trained this run, such as "acgpt", or None for a stock model."""
        return self._llm.trained_by

    @accepts(FillSettings)
    def fill(
        self,
        text: str | None = None,
        *,
        prefix: str = "",
        suffix: str = "",
        choices: Iterable[str] | None = None,
        **options: Any,
    ) -> FillResult:
        """Fill the gaps of a text, as in "The ___ barked at the ___{1} all night."

        `prefix` and `suffix` go around the text and are never read as markup. With no text, one gap of
        unknown length lies between them. With `choices`, the text's one gap is a choice among them.
        """
        from bothways.fill.filler import fill_all

        settings = FillSettings(**options)
        template = read_template(
            text,
            settings,
            prefix,
            suffix,
            None if choices is None else list(cells_of(choices)),
        )
        return unwrap(next(fill_all(self._llm, [template], settings)))

    @accepts(ScoreSettings)
    def score(
        self,
        text: str,
        *,
        context: str = "",
        target: str | None = None,
        position: int | None = None,
        **options: Any,
    ) -> ScoreResult:
        """Give the surprisal in bits of each word and [[marked span]], from the left and from both sides.

        `context` comes before the text and is not scored. `target` scores only that word, where it stands in
        the text or in place of the text's ___. `position` names the word by its number, from 1.
        """
        options |= {
            name: [given]
            for name, given in {"targets": target, "positions": position}.items()
            if given is not None
        }
        return next(self.score_many([text], contexts=[context], errors="raise", **options))

    @accepts(CorrectSettings)
    def correct(self, text: str, **options: Any) -> CorrectResult:
        """Find and mend the slips in a text. `keep` and `pairs` may also be the paths of files."""
        return next(self.correct_many([text], errors="raise", **options))

    @overload
    def correct_many(
        self, texts: Iterable[str], *, errors: Literal["raise"] = ..., **options: Any
    ) -> Iterator[CorrectResult]: ...

    @overload
    def correct_many(
        self, texts: Iterable[str], *, errors: Literal["return"], **options: Any
    ) -> Iterator[CorrectResult | BothwaysError]: ...

    @accepts(CorrectSettings)
    def correct_many(
        self, texts: Iterable[str], *, column: str | None = None, errors: str = "raise", **options: Any
    ) -> Iterator[Any]:
        """`correct` each text, in order and in shared batches. errors="return" yields a bad text's error."""
        for name, read in (("keep", read_kept_words), ("pairs", read_corrected_pairs)):
            given = options.get(name, ())
            if isinstance(given, str | os.PathLike):
                options[name] = read(os.fspath(given))
            else:
                options[name] = list(given or ())
        task = CorrectTable(TEXT, CorrectSettings(**options))
        return results_of(task, self._llm, {"text": cells_of(texts, column)}, errors)

    @accepts(GenerateSettings)
    def generate(
        self,
        text: Prompt = "",
        *,
        watch: Callable[[str, list[str | None]], None] | None = None,
        **options: Any,
    ) -> GenerateResult:
        """Continue a text or a conversation, greedily by default.

        A conversation is a list of {"role", "content"} messages, or {"messages": [...], "tools": [...]}.
        After each forward pass, `watch` gets the finished text and a list with the text of each later token,
        which is None for a mask.
        """
        from bothways.generate.generator import generate_all

        prompt = read_prompt(text)
        settings = GenerateSettings.for_prompts(options, not isinstance(prompt, str))

        def show(written: "Written") -> None:
            if watch is not None:
                watch(written.text, written.later)

        return unwrap(next(generate_all(self._llm, [prompt], settings, None if watch is None else show)))

    @overload
    def fill_many(
        self, texts: Iterable[str], *, errors: Literal["raise"] = ..., **options: Any
    ) -> Iterator[FillResult]: ...

    @overload
    def fill_many(
        self, texts: Iterable[str], *, errors: Literal["return"], **options: Any
    ) -> Iterator[FillResult | BothwaysError]: ...

    @accepts(FillSettings)
    def fill_many(
        self, texts: Iterable[str], *, column: str | None = None, errors: str = "raise", **options: Any
    ) -> Iterator[Any]:
        """`fill` each text, in order and in shared batches. errors="return" yields a bad text's error."""
        task = FillTable(TEXT, FillSettings(**options), FillColumns())
        return results_of(task, self._llm, {"text": cells_of(texts, column)}, errors)

    @overload
    def score_many(
        self, texts: Iterable[str], *, errors: Literal["raise"] = ..., **options: Any
    ) -> Iterator[ScoreResult]: ...

    @overload
    def score_many(
        self, texts: Iterable[str], *, errors: Literal["return"], **options: Any
    ) -> Iterator[ScoreResult | BothwaysError]: ...

    @accepts(ScoreSettings)
    def score_many(
        self,
        texts: Iterable[str],
        *,
        contexts: Iterable[str] | None = None,
        targets: Iterable[str] | None = None,
        positions: Iterable[int] | None = None,
        column: str | None = None,
        errors: str = "raise",
        **options: Any,
    ) -> Iterator[Any]:
        """`score` each text, in order and in shared batches. errors="return" yields a bad text's error."""
        others = {"context": contexts, "target": targets, "position": positions}
        given = {name: cells_of(cells) for name, cells in others.items() if cells is not None}
        columns = ScoreColumns.picked_from({f"{name}_column": name for name in given})
        task = ScoreTable(TEXT, ScoreSettings(**options), columns)
        return results_of(task, self._llm, {"text": cells_of(texts, column)} | given, errors)

    @overload
    def generate_many(
        self, texts: Iterable[Prompt], *, errors: Literal["raise"] = ..., **options: Any
    ) -> Iterator[GenerateResult]: ...

    @overload
    def generate_many(
        self, texts: Iterable[Prompt], *, errors: Literal["return"], **options: Any
    ) -> Iterator[GenerateResult | BothwaysError]: ...

    @accepts(GenerateSettings)
    def generate_many(
        self, texts: Iterable[Prompt], *, column: str | None = None, errors: str = "raise", **options: Any
    ) -> Iterator[Any]:
        """Continue each text, in order and in shared batches. errors="return" yields a bad text's error."""
        if is_message_list(texts):
            raise BothwaysError("Expected several conversations, got one", "put it in a list")
        prompts = (attempt(read_prompt, text) for text in cells_of(texts, column))
        first = list(islice(prompts, 1))
        is_chat = any(isinstance(prompt, Conversation) for prompt in first)
        task = GenerateTable(TEXT, GenerateSettings.for_prompts(options, is_chat))
        return results_of(task, self._llm, {"text": chain(first, prompts)}, errors)

    @accepts(FillSettings, FillColumns)
    def fill_table(
        self, table: Any, *, column: str | Sequence[str] = "text", sheet: str | None = None, **options: Any
    ) -> "DataFrame":
        """`fill` the rows of a DataFrame or a file. The result has the lines of `bothways fill --csv`."""
        settings, columns = FillSettings.beside(FillColumns, options)
        return self._table(FillTable(_names(column), settings, columns), table, sheet)

    @accepts(ScoreSettings, ScoreColumns)
    def score_table(
        self, table: Any, *, column: str | Sequence[str] = "text", sheet: str | None = None, **options: Any
    ) -> "DataFrame":
        """`score` the rows of a DataFrame or a file. The result has the lines of `bothways score --csv`."""
        settings, columns = ScoreSettings.beside(ScoreColumns, options)
        return self._table(score_table(_names(column), settings, columns, ["csv"]), table, sheet)

    def _table(self, task: TableTask, table: Any, sheet: str | None) -> "DataFrame":
        from bothways.tables.pipeline import Pipeline
        from bothways.tables.write import FrameWriter

        if isinstance(table, str | os.PathLike):
            table = InputFile(str(Path(table).expanduser()), task.needed, sheet=sheet)
        elif not is_data_frame(table) or sheet is not None:
            raise BothwaysError(
                f"Cannot read a table from this {type(table).__name__}",
                "pass a DataFrame, or the path of a file with any sheet",
            )
        writer = FrameWriter(task)
        Pipeline(task, lambda: self._llm, warnings.warn).process(table, lambda _: writer)
        return writer.frame()

    def __repr__(self) -> str:
        return f"<bothways.LanguageModel {self.name} on {self._llm.runner.device}>"


@without_collection()
def load(
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    device: str | None = None,
    dtype: str | None = None,
    window: int | None = None,
    proposer: "str | Path | LanguageModel | None" = None,
    kv_memory: float | None = None,
) -> LanguageModel:
    """Load a hub name, a folder or a run, or wrap a transformers model and its tokenizer.

    A wrapped model is shared and not copied, and it goes on working as before. If its weights have 16 bits,
    they are widened as they are used, unless `dtype` names their own precision. Otherwise `device`, `dtype`,
    `window`, `proposer` and `kv_memory` mean what the flags of those names do.
    """
    kv_memory = ModelSettings(kv_memory=kv_memory).kv_memory
    if isinstance(model, str | os.PathLike):
        _refuse_tokenizer(tokenizer)
        llm = LLM.load(os.fspath(model), plain(device), plain(dtype), window)
    else:
        llm = _wrapped(model, tokenizer, window, plain(device), plain(dtype))
    llm.scheduler.limit_memory(kv_memory)
    if proposer is not None:
        if not isinstance(proposer, LanguageModel):
            proposer = load(
                proposer,
                device=device or str(llm.runner.device),
                dtype=dtype,
                kv_memory=kv_memory,
            )
        llm.take_proposals_from(proposer._llm)
    return LanguageModel(llm)


def _refuse_tokenizer(tokenizer: Any) -> None:
    if tokenizer is not None:
        raise BothwaysError(
            "A named model brings its own tokenizer", "pass a loaded model with yours, or omit it"
        )


def _check_loaded(model: Any, tokenizer: Any) -> None:
    if not hasattr(model, "config") or getattr(model, "get_output_embeddings", lambda: None)() is None:
        raise BothwaysError(
            f"Cannot use a {type(model).__name__}",
            "pass a name, or an AutoModelForCausalLM or AutoModelForMaskedLM model",
        )
    if tokenizer is None:
        raise BothwaysError(
            "A loaded model needs its tokenizer", "pass both, as in bothways.load(model, tokenizer)"
        )
    warn_if_not_as_published(tokenizer)


def _opened(model: Any, tokenizer: Any = None) -> LanguageModel:
    if not isinstance(model, LanguageModel):
        return load(model, tokenizer)
    _refuse_tokenizer(tokenizer)
    return model


def _wrapped(model: Any, tokenizer: Any, window: int | None, device: str | None, dtype: str | None) -> LLM:
    _check_loaded(model, tokenizer)
    keeps_precision = dtype == plain(model.dtype)
    if device is not None or not (keeps_precision or dtype in (None, "float32", FASTEST)):
        raise BothwaysError("bothways never moves or casts your model", "call model.to(...) yourself first")
    widening = WideningAroundMatmuls if rounds_matmuls(dtype, model.device) else Widening
    llm = LLM.wrap(
        model, tokenizer, window, widening=widening if is_narrow(model) and not keeps_precision else None
    )
    llm.name = model.config.name_or_path or type(model).__name__
    return llm


@accepts(TrainSettings, more=True)
def train(
    method: str | Method,
    model: Any = None,
    tokenizer: Any = None,
    *,
    out: str | Path,
    data: Data | None = None,
    validation: Data | None = None,
    recipe: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Iterable[Callable[[dict[str, Any]], object]] = (),
    progress: bool = True,
    **settings: Any,
) -> TrainResult:
    """Train by a named method, such as "acgpt" or "block", or by one of your own, into the run folder `out`.

    `model` is a hub name, a folder or a run, or "tiny", "small" or "150m" for random weights. It may also be
    a loaded model with its `tokenizer`, of which a copy is trained. `data` and `validation` are files,
    folders or hub data sets, or a Dataset, a DataFrame or a list of rows. `recipe` is a TOML file of
    settings, which the keywords override. `resume` continues the run in `out` with the settings stored
    there, and `overwrite` replaces it. Each of the `callbacks` gets every line of metrics, and may return
    True to stop the run. The method's own settings are keywords too. Ctrl-C saves a checkpoint before
    KeyboardInterrupt is raised.
    """
    from bothways.training.job import read_job

    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks)):
        raise BothwaysError("A callback cannot be called", "pass functions that take a dict of metrics")
    model, loaded = _to_train(model, tokenizer)
    names = _sources(data=data, validation=validation)
    job = read_job(method, out, {"model": model, **names, **settings}, recipe, resume, overwrite)
    from bothways.training.trainer import run_training

    return run_training(replace(job, loaded=loaded), progress, callbacks)


def _to_train(model: Any, tokenizer: Any) -> tuple[Any, tuple[Any, Any] | None]:
    """The name for the settings, and any loaded model and tokenizer that it stands for."""
    from bothways.training.job import LOADED_MODEL

    if isinstance(model, LanguageModel) and tokenizer is None:
        llm = model._llm
        if llm.owns_model:
            return str(llm.origin), None
        model = llm.runner.model
        tokenizer = llm.tokenizer.pretrained
    if model is None or isinstance(model, str | os.PathLike):
        _refuse_tokenizer(tokenizer)
        return model, None
    _check_loaded(model, tokenizer)
    if hasattr(model, "peft_config") or getattr(model, "is_quantized", False):
        raise BothwaysError(
            "The model has an adapter or quantised weights",
            'call its merge_and_unload(), or pass its name with tuning="qlora"',
        )
    return LOADED_MODEL, (model, tokenizer)


def dry_run(
    method: str | Method,
    model: str | Path | None = None,
    *,
    data: Data | None = None,
    validation: Data | None = None,
    recipe: str | Path | None = None,
    devices: int | None = None,
    device_memory: float | None = None,
    progress: bool = True,
    **settings: Any,
) -> DryRunResult:
    """The steps, slots and memory that `train` would need with these arguments. No weights are loaded.

    `devices` and `device_memory`, in gigabytes, describe GPUs that this machine need not have.
    """
    from bothways.training.job import read_job

    machine = DryRunSettings(dry_run=True, devices=devices, device_memory=device_memory)
    names = _sources(data=data, validation=validation)
    job = read_job(method, None, {"model": model, **names, **settings}, recipe, resume=False)
    from bothways.training.dry_run import plan_training

    return plan_training(job, machine, progress)


@accepts(ExportSettings)
def export(run: str | Path, out: str | Path, **options: Any) -> Path:
    """Write a run as a folder that plain transformers loads, with any adapter merged and a model card."""
    settings = ExportSettings(**options)
    from bothways.training.export import export_run

    return export_run(Path(run).expanduser(), Path(out).expanduser(), settings)


@accepts(TextTaskSettings, more=True)
def evaluate(
    task: str,
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    data: Data | None = None,
    limit: int | None = None,
    effort: int = DEFAULT_EFFORT,
    progress: bool = False,
    **options: Any,
) -> EvalResult:
    """Measure a model on the first `limit` examples or windows of some data.

    "cloze", "winogrande" and "code-infill" fill gaps. "perplexity", "conditionals", "mauve", "decoding" and
    "spectrum" read running text, and take the options below. In "sudoku", "stg", "order" and "gsm8k" the
    model generates each answer, and "harness:NAME" is a task of lm-evaluation-harness. Tasks that generate
    take the max_tokens, threshold, per_pass, block, cache and revise of `LanguageModel.generate`. `model` and
    `data` may be anything that `train` takes.
    """
    from bothways.corpora.sources import data_argument
    from bothways.evaluation.registry import prepare_evaluation

    evaluation = prepare_evaluation(task, data_argument("data", data), limit, effort, **options)
    lm = _opened(model, tokenizer)
    return replace(evaluation.run(lm._llm, Reporter(quiet=not progress)), model=lm.name)


@accepts(SpectrumSettings, without=("limit",))
def inspect_spectrum(
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    data: Data | None = None,
    method: str | Method | None = None,
    progress: bool = False,
    **options: Any,
) -> SpectrumResult:
    """The eigenvalues of the Gram matrix of the passages' gradients, with their SNR, MLC and effective rank.

    `method` says whose loss to use, by default a run's own. Without `data`, a run's own is used too.
    """
    from bothways.inspect.spectrum import measure_spectrum
    from bothways.inspect.subject import spectrum_llm, spectrum_settings

    is_named = isinstance(model, str | os.PathLike) and tokenizer is None
    if method is not None and not is_named:
        raise BothwaysError("A method may have to change the model", "pass the model's name, or drop method")
    lm = None if is_named else _opened(model, tokenizer)
    name = os.fspath(model) if lm is None else lm.name
    names = _sources(data=data) if data is not None else {}
    settings = spectrum_settings(name, names | options)
    llm = spectrum_llm(name, method, {}, settings, None) if lm is None else lm._llm
    return SpectrumResult(name, **measure_spectrum(llm, settings, Reporter(quiet=not progress)))


@accepts(PerturbationSettings)
def inspect_perturbation(
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    text: str | None = None,
    progress: bool = False,
    **options: Any,
) -> PerturbationResult:
    """How the effect of changing one token of the text decays with distance, beside an untrained control."""
    from bothways.inspect.perturbation import measure_perturbation

    settings = PerturbationSettings(**options)
    lm = _opened(model, tokenizer)
    return PerturbationResult(
        lm.name, **measure_perturbation(lm._llm, text, settings, Reporter(quiet=not progress))
    )


@accepts(AttentionSettings)
def inspect_attention(*models: Any, data: Data | None = None, **options: Any) -> AttentionResult:
    """Where each model attends when it predicts an effect. Each is a name or a `LanguageModel`."""
    from bothways.corpora.sources import data_argument
    from bothways.inspect.attention import attention_map
    from bothways.inspect.subject import graph_passages

    if not models:
        raise BothwaysError("There is no model", "pass one or more")
    first = models[0].name if isinstance(models[0], LanguageModel) else str(models[0])
    settings = AttentionSettings(data=data_argument("data", data), **options)
    passages = graph_passages(first, settings)
    maps = [{"model": lm.name, **attention_map(lm._llm, passages, settings)} for lm in map(_opened, models)]
    return AttentionResult(passages[0].whole_text, len(passages), maps)


@accepts(CompareSettings, more=True)
def compare(
    recipe: Paths,
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    device_memory: float | None = None,
    progress: bool = True,
    **settings: Any,
) -> CompareResult | ComparePlanResult:
    """Train and measure a recipe's methods, or measure finished runs. Call it again to resume after a stop.

    `recipe` is a shipped recipe's name or a TOML file, or a list of run folders and stock models. Other
    keywords change the recipe's training or evaluation, as in tokens=50_000 or limit=100. `dry_run` only
    lists the runs, with their memory on this machine or on a GPU of `device_memory` gigabytes.
    """
    from bothways.compare.comparison import run_or_plan

    machine = DryRunSettings(dry_run=dry_run, device_memory=device_memory)
    names = list(map(str, [recipe] if isinstance(recipe, str | Path) else recipe))
    return run_or_plan(names, out, settings, machine, progress)


@accepts(AnnotateSettings, without=NOT_FOR_GRAPHS)
def annotate(data: Data, output: str | Path, *, progress: bool = True, **options: Any) -> AnnotateResult:
    """Give each response a concept graph, and write the rows as JSONL. Call it again to resume."""
    from bothways.corpora.annotated import annotate_corpus
    from bothways.corpora.sources import data_argument

    source = validated("data", data_argument("data", data), DataName)
    return annotate_corpus(source, Path(output).expanduser(), options, progress)


def _sources(**arguments: Any) -> dict[str, Any]:
    from bothways.corpora.sources import data_argument

    return {keyword: data_argument(keyword, value) for keyword, value in arguments.items()}


def _names(column: str | Sequence[str]) -> tuple[str, ...]:
    names: tuple[str, ...] = validated("column", column, tuple[str, ...])
    return names
