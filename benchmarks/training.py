"""Training speed beside transformers' Trainer with peft, and peak memory on a corpus ten times as large.

python benchmarks/training.py corpus.txt

A masked model trains with `diffusion`, beside Trainer with its masking collator.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from measuring import cost_of, parser_for, spread

import bothways
from bothways.model.description import load_description
from bothways.model.formats import is_masked
from bothways.settings.model import DEFAULT_MODEL
from bothways.settings.train import TrainSettings
from bothways.training.trainer import Trainer

LENGTH, BATCH, RANK = (TrainSettings.model_fields[name].default for name in ("length", "batch_size", "rank"))
SIDES = ("ours", "theirs")
TOOK = "took"


@contextmanager
def in_turn() -> Iterator[None]:
    """Wait to be told, take a step, and say how long it took."""
    input()
    started = time.perf_counter()
    yield
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    print(TOOK, time.perf_counter() - started, flush=True)


def method_for(model: str) -> str:
    return "diffusion" if is_masked(load_description(model).config) else "causal"


def ours(corpus: Path, model: str, steps: int, length: int, out: str) -> None:
    with patch.object(Trainer, "_step", in_turn()(Trainer._step)):
        options = {
            "length": length,
            "batch_size": BATCH,
            "steps": steps,
            "validation_rows": 0,
            "save_every": steps,
            "progress": False,
        }
        bothways.train(method_for(model), model, data=corpus, out=out, **options)


def theirs(corpus: Path, model: str, steps: int, length: int, out: str) -> None:
    """The same adapters, rows and precision, and otherwise Trainer's defaults."""
    import transformers
    from peft import LoraConfig, get_peft_model

    from bothways.devices import choose_device
    from bothways.model.precision import choose_dtype

    dtype = choose_dtype(None, choose_device(None))
    turn = ExitStack()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *unused: Any, **others: Any) -> None:
            turn.enter_context(in_turn())

        def on_step_end(self, *unused: Any, **others: Any) -> None:
            turn.close()

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    tokens = tokenizer.encode(corpus.read_text(encoding="utf-8"), verbose=False)
    rows = [tokens[start : start + length] for start in range(0, steps * BATCH * length, length)]
    if method_for(model) == "causal":
        kind, task, collator = transformers.AutoModelForCausalLM, "CAUSAL_LM", None
    else:
        kind, task = transformers.AutoModelForMaskedLM, None
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    adapters = LoraConfig(task_type=task, r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    transformers.Trainer(
        get_peft_model(kind.from_pretrained(model, dtype=dtype, use_kernels=False), adapters),
        transformers.TrainingArguments(
            out,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            bf16=dtype == torch.bfloat16,
            save_strategy="no",
            report_to=[],
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        data_collator=collator,
        callbacks=[Clock()],
    ).train()


def step_times(arguments: argparse.Namespace) -> list[list[float]]:
    """Ours and theirs, step by step in turn. Each is a process, since ours tunes the allocator."""
    command = [
        sys.executable,
        __file__,
        arguments.corpus,
        "-m",
        arguments.model,
        f"--steps={arguments.steps}",
        f"--length={arguments.length}",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}

    def step(side: subprocess.Popen[str]) -> float:
        print(file=side.stdin, flush=True)
        return float(next(line for line in side.stdout if line.startswith(TOOK)).split()[1])

    with ExitStack() as stack:
        sides = [
            stack.enter_context(subprocess.Popen([*command, f"--side={side}"], **pipes)) for side in SIDES
        ]
        times = [[*map(step, sides)] for _ in range(arguments.steps)]
        for side in sides:
            side.communicate()
    return times[2:-1]  # once both have their optimizer's state, and before either is saving


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("corpus", type=Path, help="a text of about a megabyte")
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--length", type=int, default=LENGTH, help="on a GPU, try 2048")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    if arguments.side:
        with tempfile.TemporaryDirectory() as out:
            (ours if arguments.side == "ours" else theirs)(
                arguments.corpus, arguments.model, arguments.steps, arguments.length, out
            )
        return

    times = step_times(arguments)
    speed = BATCH * arguments.length / statistics.median(own for own, _ in times)
    ratios = spread([peer / own for own, peer in times])
    method = method_for(arguments.model)
    print(f"{method}: {speed:.0f} tokens a second, {ratios} times Trainer's", flush=True)
    for scale in (1, 10) if method == "causal" else ():
        with tempfile.TemporaryDirectory() as folder:
            corpus = Path(folder, "corpus.txt")
            corpus.write_bytes(arguments.corpus.read_bytes() * scale)
            flags = ["-m", arguments.model, "--data", corpus, "--steps", 3, "--out", f"{folder}/run"]
            peak = cost_of(["train", "acgpt", *flags])[1]
            print(f"acgpt, {corpus.stat().st_size / 1e6:.0f} MB of text: {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
