"""Carrying out a request to train."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from bothways.decode.decoder import Decoder
from bothways.model.memory import keeping_free_memory, release_free_memory
from bothways.model.network import Network
from bothways.report.messages import Messages
from bothways.results import TrainResult
from bothways.runs import storage
from bothways.runs.folder import Checkpoint, RunFolder, State
from bothways.training.cluster import Cluster
from bothways.training.learner import Learner
from bothways.training.loop import Loop
from bothways.training.monitor import monitors
from bothways.training.request import Request, check_folder, check_sharding
from bothways.training.rows import Rows
from bothways.training.setup import Ready, begin, go_on
from bothways.training.snapshot import restore_optimizer


def carry_out(request: Request, progress: bool) -> TrainResult:
    cluster, run = Cluster(request.settings), request.run
    messages = Messages(quiet=not progress or cluster.rank > 0)
    check_sharding(cluster.is_sharded, request.method, request.settings)  # the launcher may have asked for it
    with ExitStack() as stack:
        # The caller's random numbers go on as if nothing had happened.
        stack.enter_context(torch.random.fork_rng([cluster.device] if cluster.device.type == "cuda" else []))

        def claim() -> Checkpoint | None:
            stack.enter_context(storage.exclusively(run.path))
            check_folder(run, request.resume)
            return run.checkpoint_to_resume(messages.say)

        cluster.total([0])  # every process has now seen the folder as it was
        checkpoint = cluster.on_first(claim)
        ready = (
            go_on(request, checkpoint, cluster, messages) if checkpoint else begin(request, cluster, messages)
        )
        learner, state = _learner(ready, cluster), State()
        if checkpoint is not None:
            state = cluster.on_first(checkpoint.state)
            restore_optimizer(learner, checkpoint.path)
            if state.scaler is not None:
                cluster.accelerator.scaler.load_state_dict(state.scaler)
            messages.say(f"Going on from step {state.step:,}.")

        release_free_memory()
        with keeping_free_memory():
            rows, watch = Rows(run.tokens_folder, ready.settings), _watcher(ready, learner, run)
            Loop(learner, rows, run, state, messages, watch).train()
        cluster.on_first(lambda: storage.discard(run.tokens_folder))
    return summary(run, state)


def summary(run: RunFolder, state: State) -> TrainResult:
    record, logged = run.record(), run.metrics()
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
    )


def _watcher(ready: Ready, learner: Learner, run: RunFolder) -> Callable[[], dict[str, float]]:
    """Measures the model as it is now, on the tasks of --monitor."""
    if not (evaluations := monitors(ready.settings)):
        return dict
    decoder = Decoder.of(Network(ready.model), ready.vocabulary, None, run.record())
    decoder.origin, decoder.objective = run.path, learner.objective

    def watch() -> dict[str, float]:
        measured = (evaluation.measure(decoder, Messages(quiet=True)) for evaluation in evaluations)
        return {name: value for one in measured for name, value in one.metrics.items()}

    return watch


def _learner(ready: Ready, cluster: Cluster) -> Learner:
    if ready.settings.is_adapter:
        from bothways.training.lora import speed_up

        speed_up(ready.model, cluster.dtype)
    if ready.settings.activation_checkpointing:
        # The reentrant kind silently drops the gradient of a term that reads inner activations.
        ready.model.activation_checkpointing_enable({"use_reentrant": False})
    return Learner(ready.model, ready.method, ready.settings, cluster, ready.blank)
