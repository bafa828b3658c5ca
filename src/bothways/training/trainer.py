"""The training loop: step, log, validate and save, until the budget is spent or a signal stops it."""

import gc
import math
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch

from bothways import storage
from bothways.corpora.bigrams import Bigrams, sampled_answers
from bothways.corpora.packing import Chunk
from bothways.devices import allocating_for_training, matmul_rate, release_free_memory, with_gradients
from bothways.errors import BothwaysError, suggest
from bothways.evaluation.drafting import speed_of_drafts
from bothways.generate.request import TokenPrompt
from bothways.llm import LLM
from bothways.model.gated_lora import gate_adapter
from bothways.model.precision import has_fast_bfloat16
from bothways.report.progress import Reporter, Status
from bothways.report.text import duration
from bothways.results import TrainResult
from bothways.runs import Checkpoint, RunFolder, TrainState
from bothways.settings.model import USUAL
from bothways.settings.options import plain
from bothways.settings.train import BUDGETS, VALIDATION_LOSS, TrainSettings
from bothways.training.budget import Budget
from bothways.training.checkpoint import restore_optimizer, save_checkpoint
from bothways.training.distributed import Distributed
from bothways.training.job import TrainJob, check_folder, check_sharding
from bothways.training.loader import LaidOutRow, StepDataset, lay_out
from bothways.training.metrics import ArithmeticCount, MetricsLogger
from bothways.training.monitor import Monitor
from bothways.training.rows import RowLoader, TrainingRow
from bothways.training.setup import LOADED_COPY, TrainingSetup, resume_run, start_run
from bothways.training.step import TrainStep, UnreadStep

# It gets each line of metrics, and may return True to stop the run.
Callback = Callable[[dict[str, Any]], object]

WORKERS = 2
SMOOTHING = 0.1  # of the loss that the progress display shows
SECONDS_BETWEEN_SAVES = 60
SAVING_SHARE = 0.05  # a large model saves less often, to spend no more of its time on it than this


@contextmanager
def stop_requests(second_aborts: bool) -> Iterator[list[int]]:
    """Yields a list of the signals received. A launcher repeats them, so under one none may abort."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received and second_aborts:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@dataclass
class Interval:
    """The steps since the last line of metrics."""

    unread: list[UnreadStep] = field(default_factory=list)
    metrics: list[dict[str, float]] = field(default_factory=list)
    tokens: float = 0
    operations: float = 0
    seconds: float = 0


class Trainer:
    def __init__(
        self,
        train_step: TrainStep,
        rows: RowLoader,
        run: RunFolder,
        state: TrainState,
        reporter: Reporter,
        monitor: Monitor,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.train_step = train_step
        self.rows = rows
        self.run = run
        self.state = state
        self.reporter = reporter
        self.settings = train_step.settings
        self.world = train_step.world
        self.budget = Budget(self.settings, run.record().corpus)
        self.logger = MetricsLogger(run)
        self._validation = rows.validation()
        self._monitor = monitor
        self._callbacks = callbacks
        self._is_cancelled = False
        self._callback_error: BaseException | None = None
        self._arithmetic = ArithmeticCount(train_step.runner)
        device, dtype = self.world.device, self.world.dtype
        is_native = device.type != "cpu" or dtype == torch.float32 or has_fast_bfloat16(device)
        self._peak_rate = self.world.size * matmul_rate(device, dtype, is_native)
        self._interval = Interval()
        self._loss: float | None = None
        self._next_save = state.seconds + SECONDS_BETWEEN_SAVES

    def train(self) -> None:
        self._check_watched_metric()
        self.world.on_rank_zero(lambda: self.logger.open(self.state.step))
        try:
            with stop_requests(second_aborts=self.world.size == 1) as signals:
                with closing(self._steps()) as steps, self.reporter.progress(self._status):
                    self._until_spent_or(signals, steps)
                if self._callback_error is not None:
                    self._callback_error.add_note(
                        f"{self.run.path} is saved at step {self.state.step:,}; pass resume=True to go on."
                    )
                    raise self._callback_error
                # A signal that came during the last step must still stop what would train next.
                if not self._is_finished() or (signals and self.world.size == 1):
                    self.reporter.say(
                        f"Stopped and saved at step {self.state.step:,}; add --resume to continue."
                    )
                    raise KeyboardInterrupt
        finally:
            self.logger.close()

    def _is_finished(self) -> bool:
        return (
            self.budget.is_spent(self.state)
            or self.budget.is_out_of_patience(self.state)
            or self._is_cancelled
        )

    def _check_watched_metric(self) -> None:
        """Only a measurement tells which metrics a task has, and a wrong name should cost no training."""
        name = self.settings.watched_metric
        state = self.state
        if name is None or self.run.checkpoint_of(state.best_step) is None:
            state.best_step = None
            state.best_value = None
            state.since_best = 0
        if name == VALIDATION_LOSS and not self._validation:
            raise BothwaysError("This run has no validation loss", "drop --keep-best and --patience")
        if name not in (None, VALIDATION_LOSS) and state.step == 0:
            measured = self._monitor.measure(self.train_step.objective)
            if name not in measured:
                raise BothwaysError(
                    f"No monitored metric is called {name!r}{suggest(str(name), measured)}",
                    f"give --best-by one of {', '.join(measured)}, with --overwrite",
                )

    def _steps(self) -> Generator[list[LaidOutRow]]:
        settings = self.settings
        world = self.world
        train_step = self.train_step
        # A CPU has no cores to spare for workers, and only Linux forks them with plug-ins already loaded.
        usual = WORKERS if world.queues_work and sys.platform == "linux" else 0
        places = range(world.rank, settings.batch_size, world.size)
        dataset = StepDataset(self.rows, places, train_step.method, train_step.blank)
        return dataset.from_step(self.state.step, usual if settings.workers is None else settings.workers)

    def _until_spent_or(self, signals: list[int], steps: Iterator[list[LaidOutRow]]) -> None:
        state = self.state
        settings = self.settings
        origin = time.monotonic() - state.seconds
        is_last = self._is_finished()
        while not is_last:
            started = time.monotonic()
            learning_rate = self.budget.learning_rate(state)
            self._step(next(steps), learning_rate)
            if not self.world.queues_work or _is_due(state.step, settings.log_every):
                self._read()
            # The ranks must agree on these, or one would wait forever for the others.
            times = [(time.monotonic() - since) * (self.world.rank == 0) for since in (origin, started)]
            state.seconds, seconds, stops = self.world.all_reduce([*times, len(signals)])
            state.step_seconds += seconds
            self._interval.seconds += seconds
            is_spent = self.budget.is_spent(state)
            is_last = is_spent or stops > 0

            validates = is_spent or _is_due(state.step, settings.validate_every)
            is_due = state.step in settings.monitor_at or _is_due(state.step, settings.monitor_every)
            is_monitored = bool(settings.monitor) and (is_due or is_spent)
            if is_last or validates or is_monitored or _is_due(state.step, settings.log_every):
                self._log(learning_rate, validates, is_monitored)
                is_last = is_last or self._is_finished()
            is_time = settings.save_every is None and state.seconds >= self._next_save
            if (
                is_last
                or is_time
                or state.best_step == state.step
                or _is_due(state.step, settings.save_every)
            ):
                self._save(plots=is_last or is_time)

    def _step(self, rows: list[LaidOutRow], learning_rate: float) -> None:
        state = self.state
        interval = self._interval
        for_dropout = f"{self.settings.seed}:{state.step}:{self.world.rank}"
        torch.manual_seed(zlib.crc32(for_dropout.encode()))
        interval.unread.append(
            self.train_step.optimize(rows, learning_rate, min(1.0, self.budget.progress(state)))
        )
        own_tokens = sum(len(example.tokens) for row in rows for example, _ in row)
        own_operations = sum(
            self._arithmetic.of(layout) for row in rows for _, layouts in row for layout in layouts
        )
        tokens, operations = self.world.all_reduce([own_tokens, own_operations])
        state.step += 1
        state.tokens = state.tokens + int(tokens)
        interval.tokens = interval.tokens + tokens
        interval.operations = interval.operations + operations

    def _read(self) -> None:
        """Wait for the steps that are queued. If one diverged, the run stops before anything is saved."""
        interval = self._interval
        if interval.unread:
            first = self.state.step - len(interval.unread) + 1
            for step, metrics in enumerate(self.train_step.read(interval.unread), first):
                loss = self._require_finite(metrics["loss"], step)
                self._loss = loss if self._loss is None else self._loss + SMOOTHING * (loss - self._loss)
                interval.metrics.append(metrics)
        interval.unread = []

    def _log(self, learning_rate: float, validates: bool, is_monitored: bool) -> None:
        self._read()
        state = self.state
        interval = self._interval
        steps = self._interval.metrics
        rate = interval.operations / interval.seconds
        self._peak_rate = max(self._peak_rate, rate)  # a busy machine may have slowed the trial matmuls
        entry: dict[str, Any] = {
            "step": state.step,
            **{name: fmean(step[name] for step in steps if name in step) for name in steps[-1]},
            "lr": learning_rate,
            "tokens_per_second": interval.tokens / interval.seconds,
            "mfu": rate / self._peak_rate,
            "peak_memory": self.train_step.peak_memory,
            "tokens": state.tokens,
            "seconds": state.seconds,
        }
        if validates and self._validation:
            entry |= self._evaluate(self._validation)
        if is_monitored:
            entry["monitored"] = self._monitor.measure(self.train_step.objective)
        self._interval = Interval()
        self.world.on_rank_zero(lambda: self.logger.write(entry))
        self._watch(entry | entry.get("monitored", {}))
        self._call_back(entry)

    def _watch(self, metrics: dict[str, Any]) -> None:
        state = self.state
        name = self.settings.watched_metric
        if name is not None and name in metrics:
            state.since_best += 1
            if self.settings.is_better(metrics[name], state.best_value):
                state.best_step = state.step
                state.best_value = metrics[name]
                state.since_best = 0

    def _call_back(self, entry: dict[str, Any]) -> None:
        """A callback's error stops the run as well, and is raised once the run is saved."""
        if not self._callbacks:
            return
        try:
            answers = [callback(deepcopy(entry)) for callback in self._callbacks]
            stops = any(plain(answer) is True for answer in answers)
        except (Exception, SystemExit) as error:
            stops = True
            self._callback_error = error
        self._is_cancelled = self.world.all_reduce([stops])[0] > 0

    def _evaluate(self, rows: list[TrainingRow]) -> dict[str, float]:
        world = self.world
        train_step = self.train_step
        local = lay_out(rows[world.rank :: world.size], train_step.method, train_step.blank)
        measured = train_step.evaluate(local, len(rows))
        self._require_finite(measured[VALIDATION_LOSS], self.state.step)
        return measured

    def _save(self, plots: bool) -> None:
        self._read()
        state = self.state
        started = time.monotonic()
        # A step with a finite loss can still ruin the weights, which must not displace a good checkpoint.
        self._evaluate(self.rows.training(0, [0]))
        state.peak_memory = max(state.peak_memory, self.train_step.peak_memory)
        scaler = self.world.accelerator.scaler
        state.scaler = None if scaler is None else scaler.state_dict()
        try:
            save_checkpoint(self.train_step, self.run, state)
            if plots:
                self.world.on_rank_zero(self.logger.plot)
        except BothwaysError as error:
            raise BothwaysError(
                f"{error.cause}. {self._what_survives()}", "free some space, and add --resume"
            ) from None
        took = max(self.world.all_gather(time.monotonic() - started))
        self._next_save = state.seconds + max(SECONDS_BETWEEN_SAVES, took / SAVING_SHARE)

    def _require_finite(self, loss: float, step: int) -> float:
        if math.isfinite(loss):
            return loss
        raise BothwaysError(
            f"The loss stopped being finite at step {step:,}. {self._what_survives()}",
            f"add --resume with a lower --lr than {self.settings.lr:g}",
        )

    def _what_survives(self) -> str:
        kept = self.run.checkpoints()
        return f"The checkpoint of step {kept[0].step:,} is safe" if kept else "There is no checkpoint yet"

    def _status(self) -> Status:
        state = self.state
        steps = self.budget.steps
        loss = "no loss yet" if self._loss is None else f"loss {self._loss:.3f}"
        if steps is not None:
            return f"steps ({loss})", state.step, steps
        seconds = round(self.budget.seconds)
        return f"seconds (step {state.step:,}, {loss})", min(seconds, int(state.seconds)), seconds


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and every > 0 and step % every == 0


@with_gradients()
def run_training(job: TrainJob, progress: bool, callbacks: Sequence[Callback] = ()) -> TrainResult:
    world = Distributed(job.settings, job.method.tolerates_rounding)
    run = job.run
    reporter = Reporter(quiet=not progress or world.rank > 0)
    check_sharding(world.is_sharded, job.method)  # the launcher may have asked for it
    with ExitStack() as stack:
        # The caller's random state is left as it was.
        stack.enter_context(torch.random.fork_rng([world.device] if world.device.type == "cuda" else []))

        stack.enter_context(allocating_for_training(world.is_sharded))

        def claim() -> Checkpoint | None:
            stack.enter_context(storage.exclusively(run.path))
            stack.callback(storage.discard, run.path / LOADED_COPY)
            check_folder(run, job.resume or job.overwrite)
            checkpoint = run.checkpoint_to_resume(reporter.say) if job.resume else None
            if checkpoint is not None:
                _check_budget(job, checkpoint.state())
            return checkpoint

        world.all_reduce([0])  # a barrier: every rank has now seen the folder as it was
        checkpoint = world.on_rank_zero(claim)
        setup = (
            resume_run(job, checkpoint, world, reporter) if checkpoint else start_run(job, world, reporter)
        )
        monitor = Monitor(setup, world, run)
        train_step = _train_step(setup, world, reporter)
        state = TrainState()
        world.on_rank_zero(setup.write)
        if checkpoint is not None:
            state = world.on_rank_zero(checkpoint.state)
            restore_optimizer(train_step, checkpoint.path)
            if state.scaler is not None:
                world.accelerator.scaler.load_state_dict(state.scaler)
            reporter.say(f"Resuming from step {state.step:,}.")

        release_free_memory()
        rows = RowLoader(run.tokens_folder, setup.settings, run.record().corpus)
        Trainer(train_step, rows, run, state, reporter, monitor, callbacks).train()
        is_timed = (
            job.method.make_sampler().has_drafts and world.rank == 0 and not world.is_sharded and progress
        )
        timed_rows = (rows.validation() or rows.training(0, [0])) if is_timed else []
        world.on_rank_zero(lambda: storage.discard(run.tokens_folder))
    result = summarise_run(run, state)
    if timed_rows:
        answers = [chunk for row in timed_rows for chunk in row.chunks]
        del setup, monitor, train_step
        with reporter.waiting("timing the drafter"):
            result = replace(result, decoding=_speed_of_drafts(run, answers, world))
    return result


def _speed_of_drafts(run: RunFolder, answers: list[Chunk], world: Distributed) -> dict[str, float]:
    """With the run loaded as `generate` would load it."""
    gc.collect()
    llm = LLM.load(str(run.path), str(world.device), USUAL)
    timed = [chunk.tokens[chunk.prompt :] for chunk in answers]  # whose own bigrams would flatter it
    llm.bigrams = Bigrams(answer for answer in sampled_answers(run.samples_file) if answer not in timed)
    ends = llm.chat().ends
    prompts = [TokenPrompt(chunk.bos or 0, chunk.tokens[: chunk.prompt], ends) for chunk in answers]
    return speed_of_drafts(llm, prompts)


def _check_budget(job: TrainJob, state: TrainState) -> None:
    record = job.run.record()
    settings = job.settings
    is_new = any(getattr(settings, name) != record.settings[name] for name in BUDGETS)
    if is_new and Budget(settings, record.corpus).is_overspent(state):
        raise BothwaysError(
            f"{job.run.path} is already at step {state.step:,}, after {duration(state.seconds)}",
            "give a budget for the whole run, which is more than that",
        )


def summarise_run(run: RunFolder, state: TrainState) -> TrainResult:
    record = run.record()
    logged = run.metrics()
    settings = TrainSettings.picked_from(record.settings)
    last = logged[-1] if logged else {}
    return TrainResult(
        run=str(run.path),
        method=record.method["name"],
        steps=state.step,
        tokens=state.tokens,
        epochs=state.tokens / record.corpus["tokens"],
        seconds=state.seconds,
        tokens_per_second=state.tokens / state.step_seconds,
        peak_memory=state.peak_memory,
        loss=last.get("loss"),
        validation_loss=last.get("validation_loss"),
        not_used_whole=record.corpus["not_used_whole"],
        best_step=state.best_step,
        best_value=state.best_value,
        stopped_early=not Budget(settings, record.corpus).is_spent(state),
        history=logged,
    )


def _train_step(setup: TrainingSetup, world: Distributed, reporter: Reporter) -> TrainStep:
    if setup.method.adapts_only_copies:
        gate_adapter(setup.model)
    elif setup.settings.is_adapter:
        from bothways.training.lora import speed_up

        speed_up(setup.model)
    with reporter.waiting("fitting the model to the device"):
        train_step = TrainStep(setup.model, setup.method, setup.settings, world, setup.blank, setup.tokenizer)
        train_step.fit_to_memory()
    if world.device.type == "cuda":
        recomputed = ", with activation checkpointing" if train_step.is_checkpointed else ""
        reporter.say(f"Micro-batches in a step on each GPU: {train_step.micro_batches}{recomputed}.")
    return train_step
