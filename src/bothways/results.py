"""What the calls return, and how each result shows itself. The fields are the keys of the commands' JSON."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from markupsafe import Markup
from rich.console import Group, RenderableType
from rich.table import Column
from rich.text import Text

from bothways.report import comparison, corrections, html, inspection, terminal
from bothways.report.text import duration, excerpts, figure, visible, without_future

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TERMINAL_CONTEXT = 40  # characters shown on each side of a fill
HTML_CONTEXT = 200

BothKind = Literal["estimate", "given_length", "pseudo_log_likelihood"]
# Of the text from left to right, of the fills given the rest and their lengths, or a masked model's stand-in.
LogprobKind = Literal["causal", "given_length", "pseudo_log_likelihood"]
BOTH_NOTES = {
    None: "",
    "estimate": "; both is an estimate, ± one standard error",
    "given_length": "; both is given the length",
    "pseudo_log_likelihood": "; both and logprob are pseudo-log-likelihoods",
}


@dataclass(frozen=True)
class Fill:
    text: str
    gaps: list[str]
    logprob: float  # the natural log probability of the whole text
    probability: float  # its share of the estimated total of all the fills that the gaps allow
    offsets: list[list[int]]  # the [start, end] of each gap's fill in `text`


@dataclass(frozen=True)
class Alternative:
    word: str
    probability: float


@dataclass(frozen=True)
class Word:
    """A measure is None where it was not asked for, or cannot be had."""

    word: str
    start: int
    end: int
    left: float | None  # surprisal in bits, given the text before
    both: float | None  # surprisal in bits, given the text before and after
    entropy: float | None  # in bits, of the prediction for the word's first token
    rank: int | None  # of that token in that prediction, from 1
    both_error: float | None = None  # the standard error in bits, if `both` is an estimate
    next: list[Alternative] | None = None  # the likeliest words here, given the text before
    alternatives: list[Alternative] | None = None  # the likeliest given both sides, with the word itself


@dataclass(frozen=True)
class Region(Word):
    """A word or a phrase whose edges the user gave."""

    shares_token: bool = False  # a token crosses an edge, and counts for the region in which it begins


@dataclass(frozen=True)
class Span:
    """A marked span, with the same measures as a `Word`."""

    text: str
    start: int
    end: int
    left: float | None
    both: float | None
    entropy: float | None
    rank: int | None
    word_index: int  # of its first word, from 0
    both_error: float | None = None
    next: list[Alternative] | None = None
    alternatives: list[Alternative] | None = None


class Result(ABC):
    """A result prints as a table, both in a terminal and in a notebook."""

    def to_dict(self: Any) -> dict[str, Any]:
        """The object that `--json` prints."""
        return asdict(self)

    @abstractmethod
    def __rich__(self) -> RenderableType: ...

    def __str__(self) -> str:
        return terminal.as_text(self.__rich__())

    def __html__(self) -> Markup:
        return html.render("preformatted", str(self))

    def _repr_html_(self) -> str:
        return str(html.render("notebook", self.__html__()))


class Drawn(Result):
    """A result of `inspect`. A notebook shows its plot below its table."""

    kind: ClassVar[str]

    def figure(self) -> "Figure":
        """The plot, as a matplotlib figure."""
        return inspection.PLOTS[self.kind](vars(self))

    def __rich__(self) -> RenderableType:
        return inspection.TABLES[self.kind](vars(self))

    def __html__(self) -> Markup:
        from bothways.report.plots import data_url

        return super().__html__() + html.render("picture", self.kind, data_url(self.figure()))


@dataclass(frozen=True)
class FillResult(Result):
    input: str
    fills: list[Fill]  # best first, or in the order drawn
    windowed: bool  # if so, `logprob` covers only the text near the gaps
    given_length: bool = False  # if so, `logprob` is of the fills alone, given the rest and their lengths
    logprob_kind: LogprobKind = "causal"

    def __rich__(self) -> RenderableType:
        columns = *map(terminal.number_column, ("probability", "logprob")), Column("text", overflow="fold")
        table = terminal.new_table(*columns)
        for fill in self.fills:
            pieces = excerpts(fill.text, fill.offsets, TERMINAL_CONTEXT)
            text = Text.assemble(*((visible(piece), "bold cyan" * is_fill) for piece, is_fill in pieces))
            table.add_row(f"{fill.probability:.1%}", f"{fill.logprob:.2f}", text)
        return terminal.captioned(table, self.caveat) if self.caveat else table

    @property
    def caveat(self) -> str:
        """How to read `logprob`, if it is not that of the whole text."""
        if self.given_length:
            return "logprob is of the fills, given their lengths" + ("; windowed" if self.windowed else "")
        return "windowed: logprob covers only the text near the gaps" if self.windowed else ""

    def __html__(self) -> Markup:
        rows = [(fill, excerpts(fill.text, fill.offsets, HTML_CONTEXT)) for fill in self.fills]
        return html.render("fills", rows, self.caveat)


@dataclass(frozen=True)
class Edit:
    start: int  # in the input
    end: int
    was: str
    now: str
    probability: float
    alternatives: list[Alternative]  # what else may have been meant there


@dataclass(frozen=True)
class CorrectResult(Result):
    input: str
    text: str  # with the edits made
    edits: list[Edit]

    @classmethod
    def of(cls, text: str, edits: list[Edit]) -> "CorrectResult":
        pieces = corrections.pieces(text, edits)
        return cls(text, "".join(plain + (edit.now if edit else "") for plain, edit in pieces), edits)

    def __rich__(self) -> RenderableType:
        return corrections.marked(self.input, self.edits)

    def __html__(self) -> Markup:
        return html.render("corrections", corrections.pieces(self.input, self.edits))


@dataclass(frozen=True)
class ScoreResult(Result):
    input: str
    text: str  # the input without markup, which the offsets refer to
    logprob: float
    words: list[Word]
    spans: list[Span]
    both_kind: BothKind | None
    windowed: bool  # if so, later words saw only the most recent text
    logprob_kind: LogprobKind = "causal"
    word_count: int = 0
    token_count: int = 0  # of the tokens that `logprob` covers

    @property
    def sides(self) -> list[str]:
        return ["left"] * (self.logprob_kind == "causal") + ["both"] * (self.both_kind is not None)

    def regions(self, cells: Sequence[str]) -> Iterator["RegionResult"]:
        """One result for each of the cells that the text was joined from. A blank cell has no measures."""
        words = iter(self.words)
        for index, cell in enumerate(cells):
            measures = dict(vars(next(words))) if cell.strip() else {}
            measures.pop("word", None)
            yield RegionResult(cell, index, self.both_kind, self.windowed, **measures)

    def __rich__(self) -> RenderableType:
        scored: list[Word | Span] = [*self.words, *self.spans]
        labels = [(visible(word.word), "") for word in self.words]
        labels += [(f"[[{visible(span.text)}]]", "bold cyan") for span in self.spans]
        columns = {
            "start": [(str(one.start), "") for one in scored],
            "end": [(str(one.end), "") for one in scored],
            **{side: [terminal.heat(getattr(one, side)) for one in scored] for side in self.sides},
            "±": [terminal.number(one.both_error, ".2f", "dim") for one in scored],
            "entropy": [terminal.number(one.entropy, ".2f") for one in scored],
            "rank": [terminal.number(one.rank, "d") for one in scored],
        }
        if self.both_kind != "estimate":
            del columns["±"]
        rows = [[*cells] for cells in zip(labels, *columns.values(), strict=True)]
        caption = f"bits{BOTH_NOTES[self.both_kind]}; logprob {self.logprob:.2f}"
        if self.windowed:
            caption += "; windowed: later words saw only the most recent text"
        table = terminal.LongTable(["word", *columns], rows, caption)
        lists = [name for name in ("next", "alternatives") if any(getattr(one, name) for one in scored)]
        if not lists:
            return table
        words = terminal.new_table(Column("word"), *(Column(name, overflow="fold") for name in lists))
        for label, one in zip(labels, scored, strict=True):
            words.add_row(Text(*label), *(Text(visible(listed(getattr(one, name)))) for name in lists))
        return Group(table, "", words)

    def __html__(self) -> Markup:
        marked = {at for span in self.spans for at in range(span.start, span.end)}
        scored: list[Word | Span] = [*(self.words or self.spans)]
        return html.render(
            "heat_map", self, [(one, not marked.isdisjoint(range(one.start, one.end))) for one in scored]
        )


@dataclass(frozen=True)
class RegionResult(Result):
    """The measures of one row of a table, in the text that its group of rows makes."""

    input: str
    word_index: int  # of the row within its text, from 0
    both_kind: BothKind | None
    windowed: bool
    start: int | None = None
    end: int | None = None
    left: float | None = None
    both: float | None = None
    both_error: float | None = None
    entropy: float | None = None
    rank: int | None = None
    next: list[Alternative] | None = None
    alternatives: list[Alternative] | None = None
    shares_token: bool = False

    def __rich__(self) -> RenderableType:
        sides = ("  left ", terminal.heat(self.left), "  both ", terminal.heat(self.both))
        return Text.assemble(visible(self.input), *sides, ("  windowed" if self.windowed else "", "dim"))


def listed(alternatives: list[Alternative] | None) -> str:
    return ", ".join(f"{one.word} {one.probability:.1%}" for one in alternatives or [])


@dataclass(frozen=True)
class GenerateResult(Result):
    input: str
    text: str  # the continuation
    tokens: int  # how many were generated
    passes: int  # how many forward passes that took
    finish: Literal["end", "stop", "length"]
    approximate: bool  # if so, an approximate KV cache was used, and may have changed the text
    windowed: bool  # if so, the start of the text had left the window by the end

    def __rich__(self) -> RenderableType:
        facts = f"{self.tokens:,} tokens in {self.passes:,} passes"
        facts += "; the cache was approximate" * self.approximate
        if self.windowed:
            facts += "; windowed: the start of the text had left the window"
        return Group(Text(visible(self.text, keep="\t\n")), Text(facts, "dim"))


@dataclass(frozen=True)
class EvalResult(Result):
    task: str
    model: str
    metrics: dict[str, float]
    examples: int
    skipped: list[str]  # for each row that could not be used, which one and why
    settings: dict[str, Any]  # everything needed to get these numbers again
    bound: bool = False  # if so, the true perplexity is no higher, apart from the error below
    standard_errors: dict[str, float] = field(default_factory=dict)  # of metrics that are random estimates

    def __rich__(self) -> RenderableType:
        if any(name.startswith("left_") for name in self.metrics):
            return self._accuracy_table()
        metrics = self.metrics
        twins = {name: twin for name in metrics if (twin := without_future(name)) in metrics}
        headings = ["future", "no future", "change"] if twins else [""]
        table = terminal.new_table(Column(self.task), *map(terminal.number_column, headings))
        for name, value in metrics.items():
            if name in twins:
                other = metrics[twins[name]]
                table.add_row(
                    name.removesuffix("_future"), figure(value), figure(other), f"{value / other - 1:+.1%}"
                )
            elif name not in twins.values():
                error = f" ± {figure(self.standard_errors[name])}" if name in self.standard_errors else ""
                table.add_row(name, *[""] * bool(twins), "≤ " * self.bound + figure(value) + error)
        unit = (
            f"windows of up to {length:,} tokens" if (length := self.settings.get("length")) else "examples"
        )
        return terminal.captioned(
            table, f"{self.examples:,} {unit}" + "; a bound, ± one standard error" * self.bound
        )

    def _accuracy_table(self) -> RenderableType:
        def cell(name: str) -> str:
            if name not in self.metrics:
                return ""
            share = self.metrics[name]
            if name.startswith(
                ("calibration", "right_when", "miss_rate_")
            ):  # not a share of all the examples
                return f"{share:.1%}"
            return f"{share:.1%} ± {100 * (share * (1 - share) / self.examples) ** 0.5:.1f}"

        table = terminal.new_table(
            Column(self.task), *map(terminal.number_column, ("both sides", "left only"))
        )
        for name in self.metrics:
            if not name.startswith("left_"):
                table.add_row(name, cell(name), cell(f"left_{name}"))
        table.caption = f"{self.examples:,} examples; ± one standard error"
        return table


@dataclass(frozen=True)
class TrainResult(Result):
    run: str  # the folder, which `load` and -m take
    method: str
    steps: int
    tokens: int  # of text; a method may run more slots than that
    epochs: float
    seconds: float
    tokens_per_second: float  # not counting validation and saving
    peak_memory: int  # in bytes, of one process or device
    loss: float | None  # the mean over the last logged steps
    validation_loss: float | None
    not_used_whole: dict[str, int]  # how many examples were cut or skipped, by reason
    best_step: int | None = None  # the checkpoint that `run` stands for, if it keeps its best
    best_value: float | None = None
    stopped_early: bool = False  # by its patience or by a callback
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)  # the lines of metrics.jsonl
    # Of a drafter, on held-out prompts: tokens_per_pass, tokens_per_second and speedup.
    decoding: dict[str, float] = field(default_factory=dict)

    def _of_drafts(self) -> dict[str, str]:
        last, facts = self.history[-1] if self.history else {}, {}
        if rates := [f"{rate:.0%}" for name, rate in last.items() if name.startswith("acceptance_")]:
            facts["drafts right"] = ", ".join(rates)
        if self.decoding:
            facts["decoding"] = (
                "{tokens_per_pass:.2f} tokens a pass and {tokens_per_second:,.0f} a second, "
                "{speedup:.2f} times as fast as plain decoding"
            ).format(**self.decoding)
        return facts

    def __rich__(self) -> RenderableType:
        losses = {"loss": self.loss, "validation loss": self.validation_loss}
        facts = {
            "steps": f"{self.steps:,} in {duration(self.seconds)}" + ", stopped early" * self.stopped_early,
            "tokens": f"{self.tokens:,}, or {self.epochs:,.2f} times the data",
            "speed": f"{self.tokens_per_second:,.0f} tokens a second, in {self.peak_memory / 1e9:.1f} GB",
            **{name: f"{loss:.3f}" for name, loss in losses.items() if loss is not None},
            **self._of_drafts(),
            **{reason.lower(): f"{count:,}" for reason, count in self.not_used_whole.items()},
        }
        if self.best_value is not None:
            facts["best"] = f"{figure(self.best_value)} at step {self.best_step:,}"
        return terminal.fact_table(self.method, self.run, facts)

    def figure(self) -> "Figure":
        """The loss against the steps, as a matplotlib figure."""
        from bothways.report.plots import loss_figure

        return loss_figure(self.history)


@dataclass(frozen=True)
class DryRunResult(Result):
    method: str
    model: str
    devices: int
    length: int
    batch_size: int
    lr: float
    steps: int | None  # None if the budget is time
    slots_per_step: int  # over all devices, as a mean of some rows of the data
    micro_batches: int  # on each device
    activation_checkpointing: bool
    memory: dict[str, int]  # bytes on each device: weights, gradients, optimizer, gathered and activations
    peak_memory: int  # their sum
    device_memory: int
    fits: bool

    def __rich__(self) -> RenderableType:
        parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in self.memory.items() if size)
        verdict = f"{'fits' if self.fits else 'does not fit'} in {self.device_memory / 1e9:.0f} GB"
        facts = {
            "steps": "as many as the time allows" if self.steps is None else f"{self.steps:,}",
            "a step": f"{self.batch_size:,} rows of {self.length:,} tokens, in {self.slots_per_step:,} slots",
            "learning rate": f"{self.lr:.2g}",
            "devices": f"{self.devices:,}",
            "micro-batches": f"{self.micro_batches:,} on each device",
            "activation checkpointing": "on" if self.activation_checkpointing else "off",
            "memory of each device": f"about {self.peak_memory / 1e9:.1f} GB, which {verdict}",
            "of which": parts,
        }
        return terminal.fact_table(f"{self.method}, dry run", self.model, facts)


@dataclass(frozen=True)
class CompareResult(Result):
    title: str
    description: str
    size: str | None  # None for finished runs
    baseline: str
    notes: list[str]  # ways in which the runs were not treated alike
    planned: int  # more than there are runs, in the results.json of a comparison that has not finished
    runs: list[dict[str, Any]]
    summary: list[dict[str, Any]]  # over seeds

    def __rich__(self) -> RenderableType:
        return comparison.tables(vars(self))

    def __html__(self) -> Markup:
        return comparison.report(vars(self))


@dataclass(frozen=True)
class AnnotateResult(Result):
    output: str
    labelled_by: str  # "rule:NAME" or "model:NAME"
    rows: int
    graphs: int
    repaired: int  # how many of those graphs needed repair
    rejected: int  # rows whose reply held no graph
    reused: int  # rows from an earlier call, which were not paid for again
    failed: list[str]  # rows that got no whole reply, and will be asked again
    skipped: list[str]  # rows that could not be read
    input_tokens: int  # over all calls
    output_tokens: int
    cost: float | None
    agreement: dict[str, float] | None  # of the edges with a rule's
    unfinished: int = 0  # how many of the failed rows had a reply that was cut off, refused or empty
    without_usage: int = 0  # rows whose tokens the endpoint did not count; with any, `cost` is None

    def __rich__(self) -> RenderableType:
        counts = {"repaired": self.repaired, "rejected": self.rejected, "failed": len(self.failed)}
        facts = {"graphs": f"{self.graphs:,} for {self.rows:,} rows"}
        facts |= {name: f"{count:,}" for name, count in (counts | {"reused": self.reused}).items() if count}
        if self.input_tokens:
            cost = "" if self.cost is None else f", costing {self.cost:,.4f}"
            facts["tokens"] = f"{self.input_tokens:,} in and {self.output_tokens:,} out{cost}"
        if self.without_usage:
            facts["not counted"] = f"the tokens of {self.without_usage:,} rows, for which no usage was given"
        if self.agreement is not None:
            form = "precision {precision:.1%} of {edges:,}, recall {recall:.1%} of {rule_edges:,}"
            facts["edges"] = form.format(**self.agreement)
        return terminal.fact_table(self.labelled_by, self.output, facts)


@dataclass(frozen=True)
class SpectrumResult(Drawn):
    model: str
    method: str
    passages: int
    weights: int
    sketched: bool
    metrics: dict[str, float]
    kernels: dict[str, dict[str, Any]]  # for "loss" and "ntk": the eigenvalues, and the metrics at each k
    notes: list[str]
    settings: dict[str, Any]

    kind = "spectrum"

    @property
    def eigenvalues(self) -> list[float]:
        """Of the loss's kernel, in falling order."""
        return list(self.kernels["loss"]["eigenvalues"])


@dataclass(frozen=True)
class PerturbationResult(Drawn):
    model: str
    tokens: int
    draws: int
    seed: int
    distances: list[int]
    hidden: dict[str, Any]  # the effect on the last layer's states at each distance, and the fits to it
    logits: dict[str, Any]
    best_lag: int
    lags: list[dict[str, float]]
    untrained: dict[str, Any]  # the last four again, for the same architecture with random weights

    kind = "perturbation"


@dataclass(frozen=True)
class AttentionResult(Drawn):
    input: str
    rows: int
    models: list[dict[str, Any]]  # for each: its name, the share of each kind of token, and the tokens

    kind = "attention"


@dataclass(frozen=True)
class DoctorResult(Result):
    machine: dict[str, str]
    tolerance: float
    # By method and use: the largest difference from the reference in nats, or None after an error.
    differences: dict[str, dict[str, float | None]]
    speeds: list[dict[str, float]]  # "batch", and the tokens a second of "bothways" and "transformers"
    failures: list[str]

    def __rich__(self) -> RenderableType:
        checks = (
            (method, ["error" if one is None else f"{one:.0e}" for one in uses.values()])
            for method, uses in self.differences.items()
        )
        speeds = (
            (f"batch of {one['batch']}", [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"])
            for one in self.speeds
            for ours, theirs in [(one["bothways"], one["transformers"])]
        )
        verdict = self.failures or [f"Everything agrees with float32 on the CPU, within {self.tolerance:g}."]
        return Group(
            *(Text(visible(f"{name}: {value}")) for name, value in self.machine.items()),
            "",
            terminal.number_table("largest difference", [*next(iter(self.differences.values()))], checks),
            "",
            terminal.number_table("tokens a second", ["bothways", "transformers", "ratio"], speeds),
            "",
            *(Text(visible(line)) for line in verdict),
        )
