"""From a recipe file to a plan. docs/compare.md describes the format."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

from bothways import limits
from bothways.comparison.measuring import check_tasks, suited
from bothways.comparison.plan import AS_GIVEN, Entry, Plan, slug
from bothways.corpus import generated
from bothways.errors import BothwaysError, suggest
from bothways.settings.annotation import AnnotateSettings
from bothways.settings.checked import Checked, read_toml, refuse_unknown, underscored
from bothways.settings.evaluation import TextTaskSettings
from bothways.settings.generation import DECODING, GenerateSettings
from bothways.settings.training import BUDGETS, DataSettings, TrainSettings
from bothways.training.request import absolute, absolute_name, configured, overridden

FORMAT = 1
SHIPPED = Path(str(files("bothways") / "recipes"))
SET_BY_THE_RECIPE = ("data", "seed", "part")

Table = dict[str, Any]


@dataclass(frozen=True)
class Recipe(Checked):
    format: int = FORMAT
    title: str = "Comparison"
    description: str = ""
    data: tuple[str, ...] = ()
    test_data: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (0, 1, 2)
    tasks: tuple[str, ...] = ("conditionals",)
    decodings: tuple[Table, ...] = ()
    baseline: str | None = None
    annotate: Table = field(default_factory=dict)
    train: Table = field(default_factory=dict)
    eval: Table = field(default_factory=dict)
    methods: Table = field(default_factory=dict)
    sweeps: Table = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format > FORMAT:
            raise BothwaysError(f"The recipe has format {self.format}; upgrade bothways.")
        if not self.methods or not all(isinstance(table, dict) for table in self.methods.values()):
            raise BothwaysError("The recipe has no methods; give each a table, such as [methods.causal].")
        if not self.data:
            raise BothwaysError("The recipe names no data; give some with --data.")
        if len(self.test_data) not in (0, 1, len(self.data)):
            raise BothwaysError("Give one --test-data for all the corpora, or one for each.")
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise BothwaysError("The seeds are missing or repeat; list each once.")
        if self.baseline is not None and self.baseline not in self.methods:
            raise BothwaysError(
                f"The baseline {self.baseline!r} is not among the recipe's methods; name one that is."
            )
        check_tasks(self.tasks, self.eval)
        refuse_unknown(self.annotate, AnnotateSettings.setting_names(), "see `bothways annotate --help`")
        for decoding in self.decodings:
            refuse_unknown(_table(decoding, "decoding"), DECODING, f"a decoding sets {', '.join(DECODING)}")
            GenerateSettings(**decoding)


def read_recipe(name: str, size: str, changes: Mapping[str, Any]) -> Recipe:
    """A size is laid over the recipe, and the command line's changes over that."""
    path, shipped = Path(name).expanduser(), sorted(file.stem for file in SHIPPED.glob("*.toml"))
    if not path.is_file() and name not in shipped:
        raise BothwaysError(
            f"No recipe or run {name!r}{suggest(name, shipped)}; "
            f"name a TOML file, run folders, or {', '.join(shipped)}."
        )
    values = underscored(read_toml(path if path.is_file() else SHIPPED / f"{name}.toml"))
    sizes = _table(values.pop("size", {}), "size")
    if size != "default" and size not in sizes:
        raise BothwaysError(f"The recipe has no size {size!r}; use {', '.join(['default', *sizes])}.")
    layers = [values, underscored(_table(sizes.get(size, {}), size)), changes]
    merged: Table = {}
    for layer in layers:
        refuse_unknown(layer, Recipe.setting_names(), "settings of training go under [train]")
        merged |= {"test_data": ()} if "data" in layer else {}
        for key, value in layer.items():
            if key in ("train", "eval"):
                merged[key] = overridden(merged.get(key, {}), underscored(_table(value, key)))
            else:
                merged[key] = _table(value, key) if key in ("methods", "sweeps", "annotate") else value
    return Recipe(**merged)


def plan_of(recipe: Recipe, size: str) -> Plan:
    """Every run's settings are checked now, and not when its turn comes."""
    entries: list[Entry] = []
    variations = list(_variations(recipe))
    count = len(recipe.data) * len(variations) * len(recipe.methods) * len(recipe.seeds)
    if count > limits.COMPARED_RUNS:
        raise BothwaysError(
            f"That is {count:,} runs, and the limit is {limits.COMPARED_RUNS:,}; use fewer seeds or sweeps."
        )
    for number, corpus in enumerate(recipe.data):
        test = recipe.test_data[number % len(recipe.test_data)] if recipe.test_data else None
        test = test or generated.held_out(corpus, "test")
        planned: list[Entry] = []
        for (variation, change), seed, name in product(variations, recipe.seeds, recipe.methods):
            entry = _entry(recipe, name, seed, corpus, test, variation, change)
            # A sweep's value may be the recipe's own, or a setting that this method lacks.
            if not any(e.name == name and e.training == entry.training for e in planned):
                planned.append(
                    replace(entry, model=f"runs/{number + 1}-{slug(Path(corpus).name)}/{entry.model}")
                )
        entries += planned
    if len({entry.model.lower() for entry in entries}) < len(entries):
        raise BothwaysError(
            "Two of the recipe's methods or sweep values have nearly the same name; rename one."
        )
    baseline = recipe.baseline or next(iter(recipe.methods))
    return Plan(
        recipe.title, recipe.description, size, baseline, list(recipe.tasks), entries, list(recipe.decodings)
    )


def _variations(recipe: Recipe) -> Iterator[tuple[str, Table]]:
    """One axis at a time. A value may be a table, for settings that must change together."""
    from bothways.methods import find_method

    kinds = [find_method(str(table.get("method", name))) for name, table in recipe.methods.items()]
    known = [*TrainSettings.setting_names(), *(name for kind in kinds for name in kind.setting_names())]
    refuse_unknown(recipe.train, known, "[train] holds settings of training or of a method")
    yield AS_GIVEN, {}
    for axis, values in recipe.sweeps.items():
        if not isinstance(values, list):
            raise BothwaysError(f"The sweep {axis!r} is not a list; write it like lr = [1e-3, 1e-2].")
        for value in values:
            change = underscored(value if isinstance(value, dict) else {axis: value})
            refuse_unknown(change, known, "a sweep varies a setting of training or of a method")
            yield ", ".join(f"{name}={setting}" for name, setting in change.items()), change


def _entry(
    recipe: Recipe, name: str, seed: int, corpus: str, test: str | None, variation: str, change: Table
) -> Entry:
    from bothways.methods import find_method

    own = underscored(recipe.methods[name])
    kind = find_method(own.pop("method", name))
    budget = {*BUDGETS, "length", *["batch_size"] * ("steps" in recipe.train | change)}
    if fixed := {*own} & budget or {*own, *recipe.train, *change} & {*SET_BY_THE_RECIPE}:
        raise BothwaysError(
            f"{fixed.pop()} must be the same for every method; set it once, as docs/compare.md shows."
        )
    takes = [*TrainSettings.setting_names(), *kind.setting_names()]
    shared, swept = ({k: v for k, v in table.items() if k in takes} for table in (recipe.train, change))
    values = overridden(shared | own, swept)
    values |= {"data": corpus, "seed": seed, "part": "all" if test else "train"}
    method, settings = configured(kind.name, values, {}), absolute(TrainSettings.picked_from(values))

    settings = replace(settings, monitor=tuple(suited(settings.monitor, corpus)))

    reading = {key: value for key, value in values.items() if key in DataSettings.setting_names()}
    held_out = {"data": absolute_name(test or corpus), "part": "all" if test else "test"}
    evaluation: Table = reading | recipe.eval | held_out
    TextTaskSettings.picked_from(evaluation)
    # The length is left out if the recipe leaves it, since its default depends on the data.
    resolved = {
        key: value for key, value in asdict(settings).items() if key in values or key in ("lr", "tuning")
    }
    folder = f"{slug(variation)}/{slug(name)}-{seed}"
    return Entry(name, kind.name, seed, corpus, variation, folder, resolved | asdict(method), evaluation)


def _table(value: Any, name: str) -> Table:
    if not isinstance(value, dict):
        raise BothwaysError(f"The recipe's {name} is not a table; write it under a line [{name}].")
    return value
