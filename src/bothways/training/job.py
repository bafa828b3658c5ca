"""What a call to `train` asks for: its settings, from a recipe, flags and the run that it resumes."""

import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from bothways import limits, migrations, storage
from bothways.config import (
    ADJUSTABLE,
    BUDGETS,
    FRESH_RATES,
    GPU_BATCH,
    GPU_LENGTH,
    IN_PYTHON,
    OWN_SAMPLES,
    PRETRAINED_RATES,
    PROMPTED_LENGTH,
    DataName,
    DataSettings,
    TrainSettings,
)
from bothways.data.corpus import Corpus
from bothways.data.prompts import PromptCorpus
from bothways.data.sources import Source, source_of
from bothways.data.text import TextFile
from bothways.errors import BothwaysError, attempt, first_line
from bothways.evaluation.registry import Evaluation, options_of, prepare_evaluation
from bothways.fingerprint import Fingerprint
from bothways.options import refuse_unknown, underscored, validated
from bothways.runs import Checkpoint, RunFolder
from bothways.tasks.registry import held_out

if TYPE_CHECKING:
    from bothways.methods.base import Method

Name = TypeVar("Name", bound=DataName)

RECIPE_FORMAT = 1
SAMPLED_TOKENS, FEWEST_SAMPLED = 128_000, 256
LOADED_MODEL = f"{IN_PYTHON}model"
FENCE_AROUND_RECIPE = re.compile(r"\A\s*```\w*|```\s*\Z")  # as when it is copied from the docs
FOR_PROMPTS: dict[str, Any] = {"length": PROMPTED_LENGTH, "batch_size": 2}
FOR_ANSWERS: dict[str, Any] = {"length": PROMPTED_LENGTH, "batch_size": 1}
FOR_OWN_ANSWERS = FOR_ANSWERS | {"length": 256}
LENGTH_STEP = 64
# From the rate that we tuned at 135M, this falls to the 2e-4 that is customary at 8B.
FULL_RATE_WEIGHTS, RATE_EXPONENT = 400e6, 0.75


@dataclass(frozen=True)
class TrainJob:
    method: "Method"
    settings: TrainSettings
    run: RunFolder
    resume: bool
    chosen: frozenset[str]  # the settings that are not defaults
    overwrite: bool = False
    loaded: tuple[Any, Any] | None = None  # the model and tokenizer that LOADED_MODEL stands for

    def on_gpus(self, count: int) -> "TrainJob":
        """With the defaults for that many. Each gets at least one row."""
        usual = {"length": GPU_LENGTH, "batch_size": math.ceil(GPU_BATCH / count) * count}
        changes = {name: value for name, value in usual.items() if name not in self.chosen}
        return replace(self, settings=self.settings.replace(**changes))

    @property
    def may_cut(self) -> bool:
        """Whether an example may be cut short, as it may only to a length that the user chose."""
        return "length" in self.chosen or self.method.is_drafter  # whose answers are drawn to fit

    def with_room_for(self, tokens: int) -> "TrainJob":
        """With a default length that holds an example of that many."""
        length = max(self.settings.length, math.ceil(tokens / LENGTH_STEP) * LENGTH_STEP)
        return replace(self, settings=self.settings.replace(length=min(length, limits.ROW_TOKENS)))

    def for_model(self, method: "Method", weights: int, context: int | None) -> TrainSettings:
        """A large model gets a lower LoRA rate. A default length gives way to a short context."""
        settings = self.settings
        if settings.tuning == "lora" and "lr" not in self.chosen and weights > FULL_RATE_WEIGHTS:
            rate = PRETRAINED_RATES["lora"] * (FULL_RATE_WEIGHTS / weights) ** RATE_EXPONENT
            settings = settings.replace(lr=float(f"{rate:.1e}"))
        longest = settings.length if context is None else context - 1 - method.plain.overhang
        if settings.length > longest and ("length" in self.chosen or longest < limits.SMALLEST_WINDOW):
            raise BothwaysError(
                f"The model's context is {context:,} tokens", f"give a --length up to {longest:,}"
            )
        settings = settings.replace(length=min(settings.length, longest))
        has_size = settings.tokens or settings.steps
        is_open_ended = method.is_drafter and (
            settings.minutes or not (has_size or OWN_SAMPLES in settings.data)
        )
        if OWN_SAMPLES not in text_of(settings, method).data or settings.corpus_tokens or is_open_ended:
            return settings
        # Enough for one epoch, if the budget says how many that is.
        tokens = (
            settings.tokens or (settings.steps or 0) * settings.batch_size * settings.length or SAMPLED_TOKENS
        )
        return settings.replace(
            corpus_tokens=max(FEWEST_SAMPLED, tokens + settings.validation_rows * settings.length)
        )


def text_of(settings: TrainSettings, method: "Method") -> TrainSettings:
    """With the data that is trained on. A drafter's is the model's answers to the user's."""
    if not method.is_drafter:
        return settings
    return settings.replace(**DataSettings(data=(OWN_SAMPLES,)).model_dump())


def read_job(
    method: "str | Method",
    out: str | Path | None,
    flags: Mapping[str, Any],
    recipe: str | Path | None,
    resume: bool,
    overwrite: bool = False,
) -> TrainJob:
    """Everything that can be refused without a model is refused here, the cheapest checks first.

    A dry run needs no `out`.
    """
    values = {} if recipe is None else read_recipe_file(Path(recipe).expanduser())
    values = overridden(values, {name: value for name, value in flags.items() if value is not None})
    run = RunFolder(Path(os.devnull if out is None else out).expanduser())
    if resume and overwrite:
        raise BothwaysError("There is both --resume and --overwrite", "give one of them")
    if out is not None:
        check_folder(run, resume or overwrite)
    record = run.record() if resume and run.record_file.is_file() else None
    if record is not None:
        values = overridden(record.settings, values)
    elif values.get("data") in (None, OWN_SAMPLES, [OWN_SAMPLES]):
        values = _on_own_samples(method, values)
    settings = absolute(TrainSettings.picked_from(values))
    if OWN_SAMPLES in settings.data and settings.is_fresh:
        raise BothwaysError(
            f"{settings.model} has random weights, and no samples to learn from", "give other --data"
        )
    if run.record_file.is_file() and not (resume and run.checkpoints()):
        _refuse_deleting_inputs(run, settings, recipe)
    if record is None:
        if _kind(method).is_drafter:
            PromptCorpus(settings, samples=run.samples_file).check()
            usual = FOR_OWN_ANSWERS if OWN_SAMPLES in settings.data else FOR_ANSWERS
            settings = settings.replace(**{k: v for k, v in usual.items() if k not in values})
        elif Corpus(settings, samples=run.samples_file).check():
            settings = settings.replace(**{k: v for k, v in FOR_PROMPTS.items() if k not in values})
        elif settings.is_fresh and isinstance(method, str):
            usual = dict(_kind(method).from_scratch)
            values |= {} if usual.keys() & values.keys() else usual
        if settings.validation:
            Corpus(settings, "validation").of_source(*settings.validation).check()
    for tracker in settings.track:
        if find_spec(tracker) is None:
            raise BothwaysError(
                f"{tracker} is not installed", f"run `pip install {tracker}`, or drop --track"
            )

    stored = {} if record is None else record.method["settings"]
    if record is not None:
        migrations.check_plugin(_kind(method), stored)
    chosen = configured(method, values, stored)
    chosen.check(settings)
    check_sharding(settings.fsdp, chosen)
    monitors(settings)
    if chosen.is_drafter and OWN_SAMPLES in settings.data and len(settings.data) > 1:
        raise BothwaysError("A drafter answers either your prompts or its own", f"drop --data {OWN_SAMPLES}")
    if chosen.is_drafter and record is not None and [*map(str, settings.data)] != record.settings["data"]:
        raise BothwaysError(
            f"{run.path} holds the answers to other prompts", "drop --data, or start a new run"
        )
    if chosen.needs_graphs and record is None:
        Corpus(settings, with_graphs=True).check_graphs()
    if record is not None:
        before = _fingerprint(record.method["name"], stored, TrainSettings.picked_from(record.settings))
        _fingerprint(chosen.name, asdict(chosen), settings).require_same(
            before,
            f"{run.path} was trained",
            "resume it as it was, or start again with --overwrite or a new --out",
        )
    own = {} if isinstance(method, str) else _not_defaults(method)
    return TrainJob(chosen, settings, run, resume, frozenset([*values, *stored, *own]), overwrite)


def _on_own_samples(method: "str | Method", values: dict[str, Any]) -> dict[str, Any]:
    """With no data at all, only for a method that expects to learn from them."""
    own = {} if isinstance(method, str) else _not_defaults(method)
    usual = _kind(method).on_own_samples(own | values)
    if "data" not in values and (not usual or values.get("model") in FRESH_RATES):
        return values
    usual = {name: value for name, value in usual.items() if name not in own}
    return usual | values | {"data": OWN_SAMPLES}


def _kind(method: "str | Method") -> "type[Method]":
    from bothways.methods.registry import kind_of  # it imports PyTorch

    return kind_of(method)


def _not_defaults(method: "Method") -> dict[str, Any]:
    return {one.name: value for one in fields(method) if (value := getattr(method, one.name)) != one.default}


def overridden(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new budget replaces the old one, whatever their units, and a pretrained model its vocabulary."""
    dropped = [*BUDGETS] if any(changes.get(name) is not None for name in BUDGETS) else []
    if str(changes.get("model", "tiny")) not in FRESH_RATES:
        dropped.append("vocabulary_size")
    return {name: value for name, value in values.items() if name not in dropped} | dict(changes)


def configured(method: "str | Method", values: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Method":
    """Build the method from its settings among `values`, after refusing any value that nothing takes."""
    kind = _kind(method)
    shared, own = TrainSettings.names(), kind.setting_names()
    if clashes := set(own) & set(shared):
        raise BothwaysError(f"The method's setting {clashes.pop()!r} is also one of training's", "rename it")
    takes = ", ".join(own) or "none of its own"
    refuse_unknown(
        values, [*shared, *own], f"{kind.name} takes {takes}, and `bothways train --help` lists the rest"
    )
    given = {} if isinstance(method, str) else {k: v for k, v in asdict(method).items() if v is not None}
    return kind.picked_from({**defaults, **given, **values})


def check_sharding(is_sharded: bool, method: "Method") -> None:
    if is_sharded and not method.can_shard:
        raise BothwaysError(
            f"With these settings, {method.name} needs the whole model in each process, and FSDP shards it",
            "drop --fsdp",
        )


def absolute(settings: TrainSettings) -> TrainSettings:
    """So that a run can resume from another working directory."""
    return settings.replace(
        model=settings.model if settings.model in FRESH_RATES else absolute_name(settings.model),
        data=tuple(map(absolute_name, settings.data)),
        validation=tuple(map(absolute_name, settings.validation)),
        chat_template=settings.chat_template and absolute_name(settings.chat_template),
    )


def check_folder(run: RunFolder, may_hold_a_run: bool) -> None:
    held = storage.contents(run.path)
    if run.record_file.is_file() and not may_hold_a_run:
        raise BothwaysError(
            f"{run.path} holds another run",
            "add --resume to continue it or --overwrite to replace it, or name a new --out",
        )
    if held and not run.record_file.is_file():
        raise BothwaysError(f"{run.path} holds other files, such as {held[0]}", "name a new or empty --out")


def absolute_name(name: Name) -> Name:
    if not isinstance(name, str) or not (path := Path(name).expanduser()).exists():
        return name
    checkpoint = Checkpoint.at(path)
    return cast(Name, str(path.resolve() if checkpoint is None else checkpoint.absolute_path))


def _fingerprint(method: str, own: Mapping[str, Any], settings: TrainSettings) -> Fingerprint:
    shared = {name: value for name, value in settings if name not in ADJUSTABLE}
    return Fingerprint({"method": method, **own, **shared})


def _refuse_deleting_inputs(run: RunFolder, settings: TrainSettings, recipe: str | Path | None) -> None:
    """The run that replaces another clears its folder."""
    if Path(settings.model).is_relative_to(run.path.resolve()):
        raise BothwaysError(
            f"--overwrite would delete {settings.model}, the model to train", "name another --out"
        )
    inputs = [Path(name).expanduser() for name in (settings.chat_template, recipe) if name]
    for name in (*settings.data, *settings.validation):
        if isinstance(source := attempt(source_of, name), Source):
            inputs += source.files()
    if (file := next(filter(run.owns, inputs), None)) is not None:
        raise BothwaysError(
            f"A new run in {run.path} would delete {file}, which it is to read",
            "copy that file elsewhere, or name another --out",
        )


def monitors(settings: TrainSettings) -> list[Evaluation]:
    """A spectrum is of the training data. Anything else needs data that is not trained on."""
    evaluations = []
    for task in settings.monitor:
        takes = options_of(task)
        shared = [*DataSettings.names(), "length"]
        options = {name: value for name, value in settings if name in shared and name in takes}
        options.pop("data", None)
        if "chat_template" in options:  # the run's tokenizer has it
            options["chat_template"] = None
        if "chat" in options and "separator" not in options and not settings.chat:
            options["chat_template_kwargs"] = None
        data = settings.data
        if task != "spectrum":
            own = held_out(str(data[0]), "validation")
            if not (data := settings.validation or ((own,) if own else ())):
                raise BothwaysError(f"Monitoring {task} needs held-out data", "name it with --validation")
            options.pop("part", None)
        evaluations.append(prepare_evaluation(task, data, settings.monitor_limit, **options))
    return evaluations


def read_recipe_file(path: Path) -> dict[str, Any]:
    """Read a recipe of `train` or of `compare`. One that names no format has format 1."""
    with TextFile(str(path)) as file:
        text = "".join(line.rstrip("\r\n") + "\n" for line in file)
    if not text.strip():
        raise BothwaysError(f"{path} is empty", "write the recipe's settings in it")
    try:
        values = underscored(tomllib.loads(FENCE_AROUND_RECIPE.sub("", text)))
    except (ValueError, RecursionError) as error:
        raise BothwaysError(f"{path} is not valid TOML: {first_line(error)}", "correct that line") from None
    if (version := validated("format", values.pop("format", 1), int)) > RECIPE_FORMAT:
        raise BothwaysError(
            f"{path} has format {version}, and this bothways reads up to {RECIPE_FORMAT}", "upgrade bothways"
        )
    return values
