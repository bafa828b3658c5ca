"""Training speed beside transformers' Trainer with peft, and peak memory on a corpus ten times as large.

python benchmarks/training.py corpus.txt
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from measuring import cost_of, parser_for, spread

from bothways.settings import DEFAULT_MODEL
from bothways.settings.training import TrainSettings

LENGTH, BATCH, RANK = TrainSettings.length, TrainSettings.batch_size, TrainSettings.rank


def ours(corpus: Path, model: str, steps: int, out: str) -> list[float]:
    """The time at the end of each step."""
    import bothways

    options = {"steps": steps, "log_every": 1, "validation_rows": 0, "save_every": steps}
    bothways.train("causal", model, data=corpus, out=out, progress=False, **options)
    return [json.loads(line)["seconds"] for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def theirs(corpus: Path, model: str, steps: int, out: str) -> list[float]:
    """The same adapters, rows and precision, and otherwise Trainer's defaults."""
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    from bothways.model.device import choose_device, choose_dtype

    dtype, ends = choose_dtype(None, choose_device(None)), []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *unused: Any, **others: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.monotonic())

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.encode(corpus.read_text(encoding="utf-8"), verbose=False)
    rows = [tokens[start : start + LENGTH] for start in range(0, steps * BATCH * LENGTH, LENGTH)]
    adapters = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    transformers.Trainer(
        get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype), adapters),
        transformers.TrainingArguments(
            out,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            bf16=dtype == torch.bfloat16,
            save_strategy="no",
            report_to=[],
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[Clock()],
    ).train()
    return ends


def speed(side: str, arguments: argparse.Namespace) -> float:
    """Each side gets a process of its own, since ours tunes the allocator."""
    command = [
        sys.executable,
        __file__,
        arguments.corpus,
        "-m",
        arguments.model,
        f"--steps={arguments.steps}",
    ]
    printed = subprocess.run([*command, f"--side={side}"], capture_output=True, text=True, check=True).stdout
    return float(printed.split()[-1])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("corpus", type=Path, help="a text of about a megabyte")
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=["ours", "theirs"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    if arguments.side:
        with tempfile.TemporaryDirectory() as out:
            ends = (ours if arguments.side == "ours" else theirs)(
                arguments.corpus, arguments.model, arguments.steps, out
            )
        # Timing starts at the end of the second step, once both have their optimizer's state.
        print(BATCH * LENGTH / statistics.median(later - earlier for earlier, later in pairwise(ends[1:])))
        return

    pairs = [(speed("theirs", arguments), speed("ours", arguments)) for _ in range(arguments.rounds)]
    own = statistics.median(own for _, own in pairs)
    print(f"causal: {own:.0f} tokens a second, {spread([own / peer for peer, own in pairs])} times Trainer's")
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            corpus = Path(folder, "corpus.txt")
            corpus.write_bytes(arguments.corpus.read_bytes() * scale)
            flags = ["-m", arguments.model, "--data", corpus, "--steps", 3, "--out", f"{folder}/run"]
            peak = cost_of(["train", "acgpt", *flags])[1]
            print(f"acgpt, {corpus.stat().st_size / 1e6:.0f} MB of text: {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
