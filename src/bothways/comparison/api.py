"""`bothways.compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bothways import limits
from bothways.comparison.finished import plan_of_finished
from bothways.comparison.recipe import plan_of, read_recipe
from bothways.comparison.running import carry_out
from bothways.errors import BothwaysError
from bothways.results import CompareResult
from bothways.settings.generation import DECODING

Names = str | Path | Sequence[str | Path]
OF_EVALUATION_ONLY = ("limit", "spread", "draws", "judge", *DECODING)


def compare(
    recipe: Names,
    *,
    out: str | Path,
    data: Names = (),
    test_data: Names = (),
    size: str = "default",
    seeds: int | None = None,
    tasks: Sequence[str] = (),
    progress: bool = True,
    **settings: Any,
) -> CompareResult:
    """Train and measure a recipe's methods, or measure finished runs. Call it again to go on after a stop.

    recipe: a shipped recipe's name or a TOML file; or a list of run folders and stock models.
    data: corpora that replace the recipe's, each compared on its own; for finished runs, the held-out text.
    test_data: held-out text for those corpora. Without it, every tenth passage is held out.
    size: "default", "full" or "paper".
    seeds: how many.
    settings: changes to the recipe's training, such as tokens=50_000, and limit, spread or judge.
    """
    named, corpora, tests = _listed(recipe), _listed(data), _listed(test_data)
    settings = {name: value for name, value in settings.items() if value is not None}
    if len(named) == 1 and not _is_model(named[0]):
        if seeds is not None:
            limits.check_range("seeds", seeds, 1, limits.COMPARED_RUNS)
        changes = {
            "data": corpora,
            "test_data": tests,
            "seeds": list(range(seeds or 0)),
            "tasks": _listed(tasks),
            "train": {name: value for name, value in settings.items() if name not in OF_EVALUATION_ONLY},
            "eval": {name: value for name, value in settings.items() if name in OF_EVALUATION_ONLY},
        }
        plan = plan_of(
            read_recipe(named[0], size, {key: value for key, value in changes.items() if value}), size
        )
    elif not named or seeds is not None or size != "default" or (corpora and tests):
        raise BothwaysError("Finished runs are only measured; name them and --data, without a size or seeds.")
    else:
        plan = plan_of_finished(
            named, tuple(_listed(tasks)) or ("conditionals",), settings | {"data": corpora or tests}
        )
    return carry_out(plan, Path(out).expanduser(), progress)


def _is_model(name: str) -> bool:
    """A folder that merely shares a recipe's name, such as its report, is not one."""
    path = Path(name).expanduser()
    return any((path / file).is_file() for file in ("run.json", "config.json", "state.json"))


def _listed(names: Names) -> list[str]:
    return [str(names)] if isinstance(names, str | Path) else [*map(str, names)]
