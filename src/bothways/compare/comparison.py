"""Running a comparison: train and measure each planned run, and store the results so that it can resume."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bothways import __version__, migrations, storage
from bothways.compare.plan import ComparisonPlan, PlannedRun, suited
from bothways.compare.recipe import Table
from bothways.compare.request import GRAPHS, RecipeRequest, read_request
from bothways.compare.statistics import COSTS, RunResult, snr_against_perplexity, summarise
from bothways.compare.tokens import PER_TOKEN_TASKS, starting_model, vocabularies
from bothways.corpora.annotated import annotate_corpus
from bothways.corpora.sources import Source, source_of
from bothways.errors import BothwaysError, attempt
from bothways.evaluation.deferred import HARNESS
from bothways.evaluation.infilling import GapTask
from bothways.evaluation.registry import Evaluation, find_task, options_of, prepare_evaluation
from bothways.fingerprint import Fingerprint
from bothways.report import html
from bothways.report.display import as_html
from bothways.report.progress import Reporter
from bothways.report.text import duration
from bothways.results import ComparePlanResult, CompareResult
from bothways.runs import RunFolder, RunRecord, model_contents
from bothways.settings.data import OWN_SAMPLES
from bothways.settings.generate import DECODING
from bothways.settings.model import FRESH_RATES
from bothways.settings.options import without_nones
from bothways.settings.train import BUDGETS, DryRunSettings
from bothways.startup import launched_processes
from bothways.training.job import read_job

if TYPE_CHECKING:
    from bothways.llm import LLM


FORMAT = 3
RESULTS = "results.json"
REPORT_WIDTH = 76  # in ems
CURVE_POINTS = 100
# What the report says of a trained run, beside its method's settings.
REPORTED = (
    *("model", "tuning", "rank", *BUDGETS, "length", "batch_size"),
    *("lr", "schedule", "warmup", "weight_decay", "precision"),
)
OTHER_TOKENS = (
    "These models split text into different tokens, so a figure for each token, such as a perplexity, "
    "has no change against a baseline with another tokenizer."
)
BITS_INSTEAD = (
    "Compare bits_per_byte. A window and --limit count each model's own tokens, "
    "so only without --limit do all read the same text."
)


def run_or_plan(
    names: list[str],
    out: str | Path | None,
    options: Mapping[str, Any],
    machine: DryRunSettings,
    progress: bool,
) -> CompareResult | ComparePlanResult:
    if machine.dry_run:
        from bothways.compare.dry_run import plan_comparison

        return plan_comparison(names, options, machine, progress)
    if out is None:
        raise BothwaysError("The comparison has no folder", "name one with --out")
    return run_comparison(names, Path(out).expanduser(), options, progress)


def run_comparison(names: list[str], out: Path, options: Mapping[str, Any], progress: bool) -> CompareResult:
    """`names` is one recipe, or finished runs. `options` holds CompareSettings, and changes to the recipe."""
    request = read_request(names, options)
    if isinstance(request, ComparisonPlan):
        return _run_plan(request, {}, out, progress)
    request.plan()  # before annotating, so that a mistake costs nothing
    begun = _request_as_begun(request, out)
    if begun != request:
        Reporter(quiet=not progress).say(f"{out} began with an earlier form of this recipe, and keeps it.")
    if begun.recipe.annotate:
        _annotate(begun, out, progress)
    return _run_plan(begun.plan(out), begun.stored, out, progress)


def _request_as_begun(request: RecipeRequest, out: Path) -> RecipeRequest:
    """A shipped recipe may have changed since the comparison in that folder began."""
    if not (out / RESULTS).is_file():
        return request
    stored = storage.read_versioned(out / RESULTS, FORMAT)
    for form in (request, *request.earlier_forms(stored.get("recipe", {}))):
        plan = attempt(form.plan, out)
        if isinstance(plan, ComparisonPlan) and migrations.is_comparison_of(stored, _described(plan), []):
            return form
    return request


def _run_plan(plan: ComparisonPlan, recipe: Table, out: Path, progress: bool) -> CompareResult:
    if launched_processes() > 1:
        raise BothwaysError(
            "compare runs in one process", "train each run under the launcher, then compare the folders"
        )
    reporter = Reporter(quiet=not progress)
    with reporter.waiting("reading the models and the data"):
        fingerprint = _fingerprint(plan)
    plan, runs = _as_begun(plan, fingerprint, out)
    _check_data(plan, len(runs), out)
    tokens = vocabularies(plan)
    with storage.exclusively(out):
        plan, runs = _as_begun(plan, fingerprint, out)  # another process may have gone on with it since
        to_resume = {
            "plan": plan.identity,
            "recipe": recipe,
            "fingerprint": fingerprint.to_dict(),
            "flags": [entry.flags for entry in plan.entries],
        }
        plan = _across_tokenizers(plan, tokens)

        def store() -> CompareResult:
            result = _result(plan, runs, tokens)
            head = {"format": FORMAT, "version": __version__}
            storage.write_json(out / RESULTS, head | result.to_dict() | to_resume)
            return result

        started = time.monotonic()
        at_start = len(runs)
        result = store()
        for entry in plan.entries[at_start:]:
            pace = (time.monotonic() - started) / (len(runs) - at_start) if len(runs) > at_start else None
            left = "" if pace is None else f"; about {duration(pace * (len(plan.entries) - len(runs)))} left"
            reporter.say(
                f"Run {len(runs) + 1} of {len(plan.entries)}: "
                f"{entry.name}, seed {entry.seed}, {entry.variation}{left}."
            )
            runs.append(_run(entry, plan, out, progress))
            result = store()

        page = html.render("page", as_html(result), REPORT_WIDTH, result.title)
        storage.write_text(out / "report.html", page)
    reporter.say(f"Wrote {out / 'report.html'} and {out / RESULTS}.")
    return result


def _across_tokenizers(plan: ComparisonPlan, tokens: Sequence[Hashable]) -> ComparisonPlan:
    """Runs that stand side by side and count different tokens are measured in bits per byte too."""
    places = [(entry.corpus, entry.variation) for entry in plan.entries]
    if len(set(zip(places, tokens, strict=True))) == len(set(places)):
        return plan
    if not set(plan.tasks) & set(PER_TOKEN_TASKS):
        return replace(plan, notes=[*plan.notes, OTHER_TOKENS])
    tasks = list(dict.fromkeys(["perplexity", *plan.tasks]))
    return replace(plan, tasks=tasks, notes=[*plan.notes, f"{OTHER_TOKENS} {BITS_INSTEAD}"])


def check_report_folder(out: Path) -> list[str]:
    """Refuses a folder that is neither new nor a comparison's. Returns what it holds, apart from graphs."""
    held = [name for name in storage.contents(out) if name != GRAPHS]
    if held and RESULTS not in held:
        raise BothwaysError(f"{out} holds other files, such as {held[0]}", "name a new or empty --out")
    return held


def _described(plan: ComparisonPlan) -> dict[str, Any]:
    return asdict(plan) | {"identity": plan.identity}


def _of_each_model(
    plan: ComparisonPlan, contents: Callable[[str], str | None]
) -> list[tuple[str, str | None]]:
    names = dict.fromkeys(map(starting_model, plan.entries))
    return [(name, None if name in FRESH_RATES else contents(name)) for name in names]


def _fingerprint(plan: ComparisonPlan) -> Fingerprint:
    from bothways.model.description import tokenizer_contents

    return Fingerprint(
        models=_of_each_model(plan, model_contents),
        tokenizers=_of_each_model(plan, tokenizer_contents),
        data=[(source.name, source.contents()) for source in _sources(plan)],
    )


def _sources(plan: ComparisonPlan) -> list[Source]:
    """All that its runs are trained, validated and measured on."""
    named = (
        settings.get(key) or []
        for entry in plan.entries
        for settings in (entry.training or {}, entry.evaluation)
        for key in ("data", "validation")
    )
    names = dict.fromkeys(name for entry in named for name in ([entry] if isinstance(entry, str) else entry))
    return [source_of(name) for name in names if name != OWN_SAMPLES]


def _as_begun(
    plan: ComparisonPlan, fingerprint: Fingerprint, out: Path
) -> tuple[ComparisonPlan, list[RunResult]]:
    """The plan with the defaults that it began with, so that all its runs match, and the finished ones."""
    from bothways.model.description import former_tokenizer_contents

    held = check_report_folder(out)
    if not held:
        return plan, []
    stored = storage.read_versioned(out / RESULTS, FORMAT)
    if held == [RESULTS] and not stored.get("runs"):  # an attempt that was refused before any work
        return plan, []
    finished = [RunFolder(Path(entry.model)) for entry in plan.entries if entry.training is None]
    written = (out / RESULTS).stat().st_mtime
    stored = migrations.comparison(
        stored,
        _described(plan),
        [[checkpoint.step for checkpoint in run.checkpoints()[:1]] for run in finished],
        fingerprint.to_dict(),
        is_data_newer=any(source.has_changed_since(written) for source in _sources(plan)),
    )
    if stored.get("plan") != plan.identity:
        raise BothwaysError(
            f"{out} holds another comparison", "repeat its command to resume it, or name a new --out"
        )
    earlier = migrations.fingerprint(
        stored["fingerprint"], partial(_of_each_model, plan, former_tokenizer_contents)
    )
    fingerprint.require_same(Fingerprint(**earlier), f"{out} was measured", "name a new --out")
    entries = [
        replace(entry, flags=flags)
        for entry, flags in zip(plan.entries, migrations.training_flags(stored), strict=True)
    ]
    return replace(plan, entries=entries), list(stored["runs"])


def _check_data(plan: ComparisonPlan, done: int, out: Path) -> None:
    """A mistake in the last corpus should not wait for the runs on the first."""
    for entry in {entry.corpus: entry for entry in plan.entries[done:]}.values():
        for task in tasks_for(entry, plan):
            evaluation_of(entry, task)
        if entry.training is not None:
            read_job(entry.method, entry.folder(out), entry.flags or {}, None, resume=True)


def _run(entry: PlannedRun, plan: ComparisonPlan, out: Path, progress: bool) -> RunResult:
    from bothways.llm import LLM
    from bothways.training.trainer import run_training, summarise_run

    model = entry.model
    device = None
    if entry.training is not None:
        model = str(entry.folder(out))
        device = entry.training.get("device")
        run_training(read_job(entry.method, model, entry.flags or {}, None, resume=True), progress)
    measured = measure(LLM.load(model, device), entry, plan, Reporter(quiet=not progress))

    costs: dict[str, Any] = dict.fromkeys(COSTS)
    logged = []
    training = None
    run = RunFolder.holding(Path(model))
    if run is not None:
        state = run.checkpoint_named(Path(model)).state()
        summary = summarise_run(run, state)
        costs = {cost: getattr(summary, cost) for cost in COSTS}
        logged = [point for point in run.metrics() if point["step"] <= state.step]
        training = _reported(run.record())
    return {
        **{key: getattr(entry, key) for key in ("name", "method", "seed", "corpus", "variation", "model")},
        **measured,
        **costs,
        "settings": entry.training and entry.training | _resolved(entry, RunFolder(Path(model)).record()),
        "training": training,
        "monitored": [
            {"step": point["step"], **point["monitored"]} for point in logged if "monitored" in point
        ],
        "curve": [
            [point["tokens"], point["loss"]] for point in logged[:: -(-len(logged) // CURVE_POINTS) or 1]
        ],
    }


def _resolved(entry: PlannedRun, record: RunRecord) -> dict[str, Any]:
    """The plan's settings as training has resolved them."""
    trained_with = record.method["settings"]
    return {"lr": record.settings["lr"]} | {
        name: trained_with[name] for name in entry.training or {} if name in trained_with
    }


def _reported(record: RunRecord) -> dict[str, Any]:
    shared = {name: record.settings.get(name) for name in REPORTED if name != "rank" or record.is_adapter}
    return without_nones(shared | record.method["settings"])


def _result(plan: ComparisonPlan, runs: list[RunResult], tokens: Sequence[Hashable]) -> CompareResult:
    bounded = dict.fromkeys(
        run["name"] for run in runs if any(task.get("bound") for task in run["evaluation"].values())
    )
    notes = [f"For {name}, perplexity and bits_per_byte are upper bounds." for name in bounded]
    notes += [
        f"For {run['name']}, seed {run['seed']}, {task} left out: {' '.join(measured['skipped'][:3])}"
        for run in runs
        for task, measured in run["evaluation"].items()
        if measured.get("skipped") and isinstance(find_task(task), GapTask)
    ]
    return CompareResult(
        plan.title,
        plan.description,
        plan.size,
        plan.baseline,
        plan.notes + notes + snr_against_perplexity(runs),
        len(plan.entries),
        runs,
        summarise(runs, plan.baseline, tokens),
    )


def tasks_for(entry: PlannedRun, plan: ComparisonPlan) -> list[str]:
    return plan.tasks if entry.training is None else suited(plan.tasks, entry.corpus) or ["perplexity"]


def evaluation_of(entry: PlannedRun, task: str, decoding: Mapping[str, Any] | None = None) -> Evaluation:
    given = entry.evaluation
    options = {
        name: given[name] for name in options_of(task) if name in given and name not in ("data", "limit")
    }
    if decoding is not None:
        options = {name: value for name, value in options.items() if name not in DECODING} | dict(decoding)
    data = None if task.startswith(HARNESS) else given["data"]
    return prepare_evaluation(task, data, given.get("limit"), **options)


def measure(llm: "LLM", entry: PlannedRun, plan: ComparisonPlan, reporter: Reporter) -> dict[str, Any]:
    """Evaluate a run on each task, once for each decoding. Its `metrics` are those of the first."""
    supported = [name for name in DECODING if llm.sampler.accepts(name)]
    decodings: list[dict[str, Any]] = []
    for decoding in plan.decodings or [entry.evaluation]:
        applicable = {name: decoding[name] for name in supported if name in decoding}
        if applicable not in decodings:
            decodings.append(applicable)
    tasks = tasks_for(entry, plan)
    generating = [task for task in tasks if DECODING[0] in options_of(task)]
    results = [
        evaluation_of(entry, task, decodings[0] if task in generating else None).run(llm, reporter)
        for task in tasks
    ]
    by_decoding = [[result for result in results if result.task in generating]]
    by_decoding += [
        [evaluation_of(entry, task, decoding).run(llm, reporter) for task in generating]
        for decoding in decodings[1:]
    ]
    return {
        "metrics": _merged(results),
        "decodings": [
            {"settings": decoding, "metrics": _merged(found)}
            for decoding, found in zip(decodings, by_decoding, strict=True)
            if found and plan.decodings
        ],
        "evaluation": {
            result.task: {
                "examples": result.examples,
                "bound": result.bound,
                "skipped": result.skipped,
                **result.settings,
            }
            for result in results
        },
    }


def _merged(results: Sequence[Any]) -> dict[str, float]:
    """The harness's tasks share their metrics' names, and so add their own."""
    return {
        f"{result.task.removeprefix(HARNESS)}_{name}" if result.task.startswith(HARNESS) else name: value
        for result in results
        for name, value in result.metrics.items()
    }


def _annotate(request: RecipeRequest, out: Path, progress: bool) -> None:
    """The corpora with their graphs are kept in the report's folder, and never paid for twice."""
    recipe = request.recipe
    options = recipe.annotate | ({"rules": None, **request.teacher} if request.teacher else {})
    if not (options.get("rules") or options.get("teacher")):
        raise BothwaysError("This recipe needs a teacher for its graphs", "add --set teacher=ADDRESS")
    check_report_folder(out)
    (out / GRAPHS).mkdir(parents=True, exist_ok=True)
    for corpus, file in zip(recipe.data, request.graph_files(out), strict=True):
        # Once a run has trained on these graphs, the others must get the same.
        result = annotate_corpus(corpus, file, options, progress, asks_again=not (out / RESULTS).exists())
        failed = len(result.failed) - result.unfinished
        if failed:
            raise BothwaysError(
                f"{failed:,} rows got no answer from the teacher", "repeat the command to resume"
            )
