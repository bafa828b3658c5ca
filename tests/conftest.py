import gc
import json
import os
import random
from dataclasses import dataclass
from pathlib import Path

import pretend_gpu
import pytest
import torch
from chats import SOUNDS, conversations, saved_chat_model
from fake_hub import serving_hub
from families import tiny_masked_model, tiny_model
from filelock import FileLock
from tiny_tokenizers import KINDS, byte_level, masked_byte_level, wordpiece

import bothways
from bothways.cli.app import main
from bothways.devices import choose_device
from bothways.hub import HubUnreachableError
from bothways.settings.model import DEFAULT_MODEL
from bothways.training import trainer
from bothways.training.metrics import MetricsLogger

torch.set_num_threads(1)  # tiny models are slower on two


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", choices=["cuda", "mps"], help="run on tests/pretend_gpu.py's stand-in")


def pytest_configure(config):
    if kind := config.getoption("--pretend-gpu"):
        pretend_gpu.install(kind)
        # Measuring a card's arithmetic would take a CPU minutes.
        trainer.matmul_rate = lambda *_: 5e14


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if choose_device(None).type not in (marker.args or ("cuda", "mps")):
            pytest.skip("needs a GPU, and test_devices.py runs it on a stand-in")


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise walk all of torch and transformers


@dataclass
class Setup:
    model: object
    tokenizer: object
    lm: bothways.LanguageModel


def setup_with(tokenizer, **settings):
    model = tiny_model(vocabulary_size=len(tokenizer), **settings)
    return Setup(model, tokenizer, bothways.load(model, tokenizer))


@pytest.fixture(scope="session", params=KINDS)
def small(request):
    """A random model that can encode any text, with each kind of tokenizer."""
    return setup_with(KINDS[request.param]())


@pytest.fixture(scope="session", params=KINDS)
def tiny(request):
    """A random model whose whole alphabet is "ab "."""
    return setup_with(KINDS[request.param](tiny=True))


@pytest.fixture(scope="session", params=KINDS)
def cramped(request):
    """Learned positions and a context of 48 tokens: a position past it would crash."""
    return setup_with(KINDS[request.param](), family="gpt2", context=48)


@pytest.fixture(scope="session", params=["bert", "roberta", "modernbert"])
def masked(request):
    tokenizer = wordpiece() if request.param == "bert" else masked_byte_level()
    model = tiny_masked_model(request.param, tokenizer)
    return Setup(model, tokenizer, bothways.load(model, tokenizer))


@pytest.fixture(scope="session")
def masked_folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("masked")
    tiny_masked_model("bert", wordpiece()).save_pretrained(path)
    wordpiece().save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_model(vocabulary_size=len(byte_level())).save_pretrained(path)
    byte_level().save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def pretrained():
    try:
        lm = bothways.load(DEFAULT_MODEL, device="cpu")
    except HubUnreachableError:
        pytest.skip(f"needs {DEFAULT_MODEL}, and there is no network")
    return lm


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def assert_refused(self, *words):
        assert (self.status, self.out, len(self.err.splitlines())) == (2, "", 1), self
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def cli(capsys, folder):
    """Runs a command line in this process, on the small saved model unless another is named."""

    def run(*arguments):
        arguments = [str(argument) for argument in arguments]
        if arguments[0] in ("fill", "score", "correct", "generate", "eval") and "-m" not in arguments:
            arguments += ["-m", str(folder)]
        capsys.readouterr()
        status = main(arguments)
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session", autouse=True)
def without_loss_plots():
    """Drawing one takes longer than most of these runs. Yields the real thing, for the test that wants it."""
    with pytest.MonkeyPatch.context() as patch:
        real = MetricsLogger.plot
        patch.setattr(MetricsLogger, "plot", lambda _: None)
        yield real


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """Text that a tiny model learns in seconds, in which each sound gives away the animal before it."""
    rng = random.Random(0)
    sentences = (
        "The {} {} at {}.".format(*rng.choice(list(SOUNDS.items())), rng.choice(["noon", "night"]))
        for _ in range(600)
    )
    path = tmp_path_factory.mktemp("data") / "story.txt"
    path.write_text(" ".join(sentences))
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, story, folder):
    """A short run of a method on the small saved model, made once for each set of settings."""
    runs = {}

    def run(method, **settings):
        if (key := repr((method, settings))) not in runs:
            runs[key] = tmp_path_factory.mktemp("run")
            usual = {"model": folder, "steps": 3, "length": 32, "lr": 0.02, "progress": False}
            bothways.train(method, data=story, out=runs[key], **usual | settings)
        return runs[key]

    return run


@pytest.fixture(scope="session")
def taught(tmp_path_factory, story):
    """AC-GPT from scratch, trained until it uses the future. Parallel workers share one."""
    place = tmp_path_factory.getbasetemp()
    run = (place.parent if "PYTEST_XDIST_WORKER" in os.environ else place) / "taught"
    # It sits on a plateau for about 200 steps before it finds out where to look.
    settings = {"steps": 500, "batch_size": 16, "length": 16, "lr": 3e-3, "schedule": "constant"}
    with FileLock(run.with_suffix(".lock")):
        bothways.train(
            "acgpt", "tiny", data=story, out=run, resume=True, short_gaps=0.4, unconditional=0.1, **settings
        )
    return run


@pytest.fixture(scope="session")
def storyteller(trained, tmp_path_factory):
    """The small saved model, once it has learned the story's sentences."""
    run = trained("causal", tuning="full", steps=100, lr=0.01, length=64)
    out = bothways.export(run, tmp_path_factory.mktemp("storyteller"))
    (out / "bothways.json").unlink()
    return out


@pytest.fixture(scope="session")
def drafter(tmp_path_factory, storyteller):
    settings = {"steps": 60, "length": 64, "lr": 0.02, "validate_every": 20, "validation_rows": 4}
    settings |= {"masks": 3, "rank": 16, "lora_alpha": 32}  # as on a GPU
    run = tmp_path_factory.mktemp("drafter")
    bothways.train("draft", storyteller, out=run, precision="float32", progress=False, **settings)
    return run


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return saved_chat_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture(scope="session")
def chatty(tmp_path_factory, chat_folder):
    """A run that has learned to answer and to end its turn, with a token that is not its end of text."""
    settings = {"tuning": "full", "steps": 80, "lr": 0.01, "length": 128, "batch_size": 4, "progress": False}
    return Path(
        bothways.train(
            "causal", chat_folder, data=conversations(60), out=tmp_path_factory.mktemp("chatty"), **settings
        ).run
    )


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with serving_hub(monkeypatch, tmp_path_factory.mktemp("hub-cache")) as server:
        yield server
