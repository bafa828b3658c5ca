"""The options of `train` and `export`."""

import re
from typing import Annotated, Literal

from bothways import limits
from bothways.errors import BothwaysError
from bothways.settings.data import LARGEST_SEED, DataSettings, StoredName
from bothways.settings.model import DEFAULT_MODEL, DEVICE, FRESH_RATES, Precision
from bothways.settings.options import Flag, Settings, Switch, option

DEFAULT_LENGTH = 64
PROMPTED_LENGTH = 512  # a prompt and its response must fit in one row, which running text need not
GPU_LENGTH = 1024
GPU_BATCH = 16

# The words in the names of metrics of which less is better.
LOSSES = re.compile(
    "loss|perplexity|bits|unconditional|future|miss|passes|truncated|error_rate|calibration|changed"
)
VALIDATION_LOSS = "validation_loss"
BUDGETS = ("steps", "minutes", "tokens", "epochs")
# A resumed run may change these, because none of them changes the model's shape or the order of the data.
ADJUSTABLE = (
    *BUDGETS,
    *("lr", "clip"),  # to rescue a run that diverged
    *("data", "validation", "encoding", "skip_unreadable"),  # their tokens are compared instead
    *("accumulation", "activation_checkpointing", "device", "fsdp", "workers"),
    *("log_every", "validate_every", "save_every", "track"),
    *("keep_last", "keep_best", "patience"),
    *("monitor", "monitor_every", "monitor_at", "monitor_limit"),
)


class TrainSettings(DataSettings):
    model: Annotated[str, Flag("--model", "-m")] = option(
        DEFAULT_MODEL, "A hub name, a folder, a run, or tiny, small or 150m for random weights."
    )
    validation: tuple[StoredName, ...] = option((), "Data to validate on. Default: documents held out.")
    data_weights: tuple[float, ...] = option((), "For each --data in turn, its share of the rows of a step.")
    hold_out: Literal["documents", "rows"] = option(
        "documents", "Without --validation, whether whole documents are held out where they can be, or rows."
    )
    separate_turns: Switch = option(False, "Give each answer of a conversation an example of its own.")
    corpus_tokens: int | None = option(None, "Read only this many tokens of the data.", 1)
    length: int = option(
        DEFAULT_LENGTH,
        f"Tokens in a row. Unless set, GPUs get {GPU_LENGTH}, "
        f"a causal model's prompts on a CPU {PROMPTED_LENGTH}, and either more if an example needs it.",
        limits.SMALLEST_WINDOW,
        limits.ROW_TOKENS,
    )
    seed: int = option(0, "The seed for the weights, the order of the data and the noise.", 0, LARGEST_SEED)

    steps: int | None = option(None, "Stop after this many steps.", 1)
    minutes: float | None = option(None, "Stop after this many minutes.", 0.001)
    tokens: int | None = option(None, "Stop after this many tokens of text.", 1)
    epochs: float | None = option(None, "Stop after this many epochs. The default budget is one.", 0.001)

    tuning: Literal["lora", "qlora", "full"] | None = option(
        None, "qlora keeps the base in 4 bits. Default: lora for a pretrained model."
    )
    rank: int = option(16, "The rank of the LoRA adapters. A drafter's is 4 on a CPU.", 1, 4096)
    lora_alpha: float | None = option(
        None, "LoRA's scale, times its rank. Default: twice the rank, or 64 for a drafter on a CPU.", 1e-6
    )
    lora_dropout: float = option(0.0, "The dropout on the adapters' inputs.", 0, 0.99)
    target_modules: tuple[str, ...] = option(
        (), "A layer to adapt, such as q_proj. Default: all linear ones."
    )
    vocabulary_size: int | None = option(None, "The tokenizer's size, for random weights.", 258, 1_000_000)
    whole_words: Annotated[bool | None, Flag("--{}/--no-{}")] = option(
        None, "Let that tokenizer's tokens span anything between spaces. Default: only for task:stg."
    )

    batch_size: int = option(
        8,
        f"Rows in a step, over all devices. Unless set, GPUs get {GPU_BATCH}, "
        "and prompts on a CPU 2, or 4 with a masked model.",
        1,
        limits.BATCH_ROWS,
    )
    lr: float | None = option(None, "The peak learning rate. Default: by model and tuning.", 1e-12)
    schedule: Literal["linear", "cosine", "constant"] = option("linear", "How the learning rate decays.")
    warmup: float = option(0.05, "The fraction of the run over which the learning rate rises.", 0, 1)
    weight_decay: float = option(0.01, "AdamW's weight decay, which applies to matrices only.", 0, 10)
    clip: float = option(1.0, "The largest gradient norm, or 0 for no clipping.", 0)

    accumulation: int | None = option(
        None, "Gradient accumulation: the number of micro-batches in a step. Default: by memory.", 1
    )
    precision: Precision | None = option(None, "The precision of the arithmetic. Default: by device.")
    activation_checkpointing: Annotated[bool | None, Flag("--{}/--no-{}")] = option(
        None, "Recompute activations, to save memory. Default: on a GPU, if a row needs it."
    )
    device: str | None = DEVICE
    fsdp: Switch = option(False, "Shard the model over the launched processes.")
    workers: int | None = option(
        None, "Processes that build layouts ahead. Default: 2 for a GPU on Linux.", 0, limits.WORKERS
    )

    log_every: int = option(10, "Steps between lines of metrics.", 1)
    validate_every: int = option(200, "Steps between validations, or 0 for only at the end.", 0)
    validation_rows: int = option(32, "The most rows to validate on.", 0, limits.BATCH_ROWS)
    monitor: tuple[str, ...] = option((), "A task of eval, such as spectrum, to measure during training.")
    monitor_every: int = option(200, "Steps between those measurements.", 0)
    monitor_at: tuple[int, ...] = option((), "A further step at which to measure them.")
    monitor_limit: int = option(64, "The examples that each measurement uses.", 1, limits.EXAMPLES)
    save_every: int | None = option(None, "Steps between checkpoints. Default: about once a minute.", 1)
    keep_last: int = option(2, "How many of the newest checkpoints to keep.", 1)
    keep_best: Switch = option(False, "Also keep the best checkpoint, which the run then stands for.")
    best_by: str | None = option(
        None, "The monitored metric that says which is best. Default: the validation loss."
    )
    best_is: Literal["lowest", "highest"] | None = option(
        None, "Which end of that metric is best. Default: lowest for losses and perplexities."
    )
    patience: int | None = option(None, "Stop after this many measurements without a new best.", 1)
    track: tuple[Literal["tensorboard", "wandb"], ...] = option((), "Also log to tensorboard or wandb.")

    def check(self) -> None:
        super().check()
        given = [name for name in BUDGETS if getattr(self, name) is not None]
        if len(given) > 1:
            raise BothwaysError(f"There is both --{given[0]} and --{given[1]}", "give one budget")
        if self.is_fresh and self.is_adapter:
            raise BothwaysError(
                f"{self.model} starts from random weights, which LoRA would freeze", "drop --tuning"
            )
        if self.vocabulary_size is not None and not self.is_fresh:
            raise BothwaysError(
                f"{self.model} has its own tokenizer", "drop --vocabulary-size, or use -m tiny, small or 150m"
            )
        if (self.accumulation or 1) > self.batch_size:
            raise BothwaysError(
                f"A batch of {self.batch_size} rows cannot be split into {self.accumulation} micro-batches",
                "lower --accumulation, or raise --batch-size",
            )
        if self.fsdp and self.tuning == "qlora":
            raise BothwaysError("--fsdp cannot shard 4-bit weights", "drop it, or use --tuning lora")
        if self.fsdp and self.precision == "float16":
            raise BothwaysError("--fsdp does not scale float16 gradients", "use --precision bfloat16")
        weights = self.data_weights
        if weights and (len(weights) != len(self.data) or min(weights) <= 0):
            raise BothwaysError(
                f"There are {len(self.data)} data sources, and the weights are {list(weights)}",
                "give --data-weights one number above 0 for each --data",
            )
        if self.best_by not in (None, VALIDATION_LOSS) and not self.monitor:
            raise BothwaysError(f"Nothing measures {self.best_by}", "name its task with --monitor")
        if self.tuning == "full" and (self.lora_alpha or self.lora_dropout or self.target_modules):
            raise BothwaysError("Full tuning has no adapters", "drop the LoRA options, or use --tuning lora")

    @property
    def watched_metric(self) -> str | None:
        """The metric that chooses the best checkpoint, if any option asks for one."""
        is_asked = self.keep_best or self.patience or self.best_by or self.best_is
        return self.best_by or VALIDATION_LOSS if is_asked else None

    def is_better(self, value: float, than: float | None) -> bool:
        best_is = self.best_is or ("lowest" if LOSSES.search(self.watched_metric or "") else "highest")
        return than is None or (value < than if best_is == "lowest" else value > than)

    @property
    def is_fresh(self) -> bool:
        """Whether the model starts from random weights."""
        return self.model in FRESH_RATES

    @property
    def is_adapter(self) -> bool:
        return self.tuning in ("lora", "qlora")


class DryRunSettings(Settings):
    dry_run: bool = option(
        False, "Print the steps, slots and memory that the run needs, and load no weights."
    )
    devices: int | None = option(
        None, "For a dry run: the number of GPUs. Default: the launched processes.", 1, 65_536
    )
    device_memory: float | None = option(
        None, "For a dry run: the gigabytes of each GPU. Default: this machine's, or 80.", 0.1
    )

    def check(self) -> None:
        if not self.dry_run and (self.devices or self.device_memory):
            raise BothwaysError(
                "--devices and --device-memory describe a machine for --dry-run",
                "add it, or launch with torchrun",
            )


class ExportSettings(Settings):
    dtype: Precision = option("float32", "The precision of the weights.")
    adapter: bool = option(False, "Write the LoRA adapter alone, and not the merged model.")
    base: str | None = option(None, "The name under which others can find a local base model.")
    push: str | None = option(None, "Also upload it to the hub, as OWNER/NAME.")
    public: bool = option(False, "Let --push create a public repository, or upload to one.")

    def check(self) -> None:
        if self.public and self.push is None:
            raise BothwaysError("--public is about the hub", "add --push OWNER/NAME")
