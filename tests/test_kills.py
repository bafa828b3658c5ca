"""SIGKILL at random moments: whatever had finished is still there, and going on gives the unbroken result.

KILL_ROUNDS=20 tries more moments.
"""

import json
import multiprocessing
import os
import time
from random import Random

import pytest
import torch
from command_process import run_command
from fake_teacher import teaching
from reference import weights

from bothways.runs import RunFolder

ROUNDS = range(int(os.getenv("KILL_ROUNDS", "1")))
MOST_KILLS = 3

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")


def start(arguments):
    """Forked from a process that has imported PyTorch and run nothing, which saves seconds each time."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["command_process"])
    process = processes.Process(target=run_command, args=([*map(str, arguments)],))
    process.start()
    return process


def finish(arguments):
    process, started = start(arguments), time.monotonic()
    process.join(300)
    assert process.exitcode == 0
    return time.monotonic() - started


def kills(arguments, seconds, seed):
    """Yields after each kill, until the command gets to its end first."""
    rng = Random(seed)
    for _ in range(MOST_KILLS):
        process = start(arguments)
        process.join(rng.uniform(0.05, 0.7) * seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        yield
        if process.exitcode == 0:
            return


def whole_lines(path):
    return path.read_text().split("\n")[:-1] if path.exists() else []


@pytest.fixture(autouse=True)
def importable(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize("seed", ROUNDS)
def test_training(seed, story, tmp_path):
    command = ["train", "greenshell", "-m", "tiny", "--data", story, "--length", 16, "--batch-size", 2]
    command += ["--steps", 12, "--save-every", 2, "--log-every", 2, "--resume", "--out"]
    seconds, run, newest = finish([*command, tmp_path / "unbroken"]), RunFolder(tmp_path / "run"), 0
    for _ in kills([*command, run.path], seconds, seed):
        for checkpoint in run.checkpoints():
            checkpoint.verify()
        before, newest = newest, max((checkpoint.step for checkpoint in run.checkpoints()), default=0)
        # A step is logged just before it is saved.
        assert newest >= max([before, *(entry["step"] - 2 for entry in run.metrics())])
    finish([*command, run.path])
    torch.testing.assert_close(weights(run.path), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    losses = [[entry["loss"] for entry in one.metrics()] for one in (run, RunFolder(tmp_path / "unbroken"))]
    assert losses[0] == losses[1]


def test_a_folder_is_locked_only_while_its_process_lives(cli, story, tmp_path):
    command = ["train", "causal", "-m", "tiny", "--data", story, "--length", 16, "--save-every", 1]
    command += ["--resume", "--out", tmp_path]
    process = start([*command, "--steps", 10_000])
    while process.is_alive() and not RunFolder(tmp_path).checkpoints():
        time.sleep(0.01)
    second = cli(*command)
    process.kill()
    process.join()
    second.assert_refused("Another process")
    assert cli(*command, "--steps", RunFolder(tmp_path).checkpoints()[0].step + 1).status == 0


@pytest.mark.parametrize("seed", ROUNDS)
def test_annotation(seed, tmp_path):
    rows = ({"prompt": f"Add {n} cats to 100 dogs.", "response": f"Sum: {n + 100}"} for n in range(1, 41))
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with teaching() as teacher:
        teacher.script = lambda *_: time.sleep(0.03)
        command = ["annotate", data, "--teacher", teacher.address, "--concurrency", 2, "--output"]
        seconds, output, kept = finish([*command, tmp_path / "unbroken.jsonl"]), tmp_path / "out.jsonl", set()
        teacher.asked.clear()
        for _ in kills([*command, output], seconds, seed):
            assert kept <= (kept := set(whole_lines(output)))
        finish([*command, output])
    assert output.read_text() == (tmp_path / "unbroken.jsonl").read_text()
    assert len(teacher.asked) <= 40 + 2 * MOST_KILLS  # only requests that were under way are paid for twice


@pytest.mark.parametrize("seed", ROUNDS)
def test_comparison(seed, story, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(
        """
        seeds = [0, 1]
        tasks = ["perplexity"]
        methods = { causal = {}, block = {} }
        eval = { limit = 2 }
        train = { model = "tiny", steps = 4, save_every = 2, length = 16, corpus_tokens = 500 }
        """
    )
    command = ["compare", recipe, "--data", story, "--out"]

    def runs(name):
        results = tmp_path / name / "results.json"
        return json.loads(results.read_text())["runs"] if results.exists() else []

    seconds, kept = finish([*command, tmp_path / "unbroken"]), []
    for _ in kills([*command, tmp_path / "out"], seconds, seed):
        assert runs("out")[: len(kept)] == kept  # times included, so none was done again
        kept = runs("out")
    finish([*command, tmp_path / "out"])
    assert runs("out")[: len(kept)] == kept
    assert [run["metrics"] for run in runs("out")] == [run["metrics"] for run in runs("unbroken")]
    assert (tmp_path / "out/report.html").read_text().endswith("</html>\n")


@pytest.mark.parametrize("seed", ROUNDS)
def test_batch_filling(seed, folder, tmp_path):
    (data := tmp_path / "in.txt").write_text(
        "".join(f"Row {n}: ___{{1 chars}} and more.\n" for n in range(60))
    )
    command = ["fill", "-m", folder, "--lines", "-i", data, "--output", output := tmp_path / "out.jsonl"]
    seconds, unbroken = finish(command), output.read_text()

    def best(lines):
        return [json.loads(line)["fills"][0]["text"] for line in lines]

    for _ in kills(command, seconds, seed):
        assert best(whole_lines(output)) == best(unbroken.splitlines())
        for partial in tmp_path.glob("out.partial*.jsonl"):
            rows = whole_lines(partial)
            assert best(rows) == best(unbroken.splitlines()[: len(rows)])


def test_each_filled_row_is_on_the_disk_before_the_next(cli, tmp_path, monkeypatch):
    """So a kill can cost only rows that were still being worked on."""
    from bothways.tables.write import JsonWriter

    (data := tmp_path / "in.txt").write_text("a ___{b|c}\n" * 5)
    output, write, stored = tmp_path / "out.jsonl", JsonWriter.write, []
    monkeypatch.setattr(
        JsonWriter, "write", lambda *one: (stored.append(len(whole_lines(output))), write(*one))
    )
    assert cli("fill", "--lines", "-i", data, "--output", output).status == 0
    assert stored == [0, 1, 2, 3, 4]
