"""What `train` is given is trained on whole, and is still there afterwards."""

import os
import shutil

import pytest
import torch
from chats import messages
from helpers import logged

import bothways
from bothways import BothwaysError

QUICK = {"steps": 2, "lr": 0.02, "progress": False}


def pairs(words):
    return [{"prompt": f"Who is {n}?", "response": "a " * (words if n == 7 else 3)} for n in range(12)]


@pytest.mark.parametrize("switch", [torch.no_grad, torch.inference_mode])
def test_training_learns_while_gradients_are_off(folder, story, trained, tmp_path, switch):
    with switch():
        bothways.train("causal", folder, data=story, out=tmp_path, **QUICK | {"steps": 3, "length": 32})
        assert not torch.is_grad_enabled()
    assert logged(tmp_path)[-1]["validation_loss"] == logged(trained("causal"))[-1]["validation_loss"]


def test_a_tokenizer_is_learned_from_rows_in_python(tmp_path):
    rows = [{"text": f"The dog barked at {n}."} for n in range(40)]
    bothways.train("causal", "tiny", data=rows, out=tmp_path, **QUICK)
    assert bothways.load(tmp_path).score("The dog barked", left_only=True).token_count == 3


@pytest.mark.parametrize("as_chat", [False, True])
def test_the_default_length_fits_the_longest_example(tmp_path, as_chat):
    rows = [messages(*row.values()) if as_chat else row for row in pairs(710)]
    result = bothways.train("causal", "tiny", data=rows, out=tmp_path, **QUICK)
    assert (result.not_used_whole, bothways.load(tmp_path).window) == ({}, 769)
    assert bothways.dry_run("causal", "tiny", data=rows, **QUICK).length == 768


def test_an_example_is_cut_only_to_a_length_that_was_asked_for(folder, tmp_path):
    for call in (bothways.dry_run, lambda *a, **k: bothways.train(*a, out=tmp_path, **k)):
        with pytest.raises(BothwaysError, match=r"row 8 has \d+ tokens.*--length 255"):
            call("causal", folder, data=pairs(300), **QUICK)
    result = bothways.train("causal", folder, data=pairs(300), out=tmp_path, length=255, **QUICK)
    assert result.not_used_whole == {"Examples cut short": 1}


@pytest.mark.parametrize("keyword", ["data", "validation"])
def test_overwriting_deletes_no_data(trained, folder, story, tmp_path, keyword):
    run = shutil.copytree(trained("causal"), tmp_path / "run")
    (samples := run / "samples.jsonl").write_text('{"text": "The dog barked at noon."}\n' * 40)
    (link := tmp_path / "link.jsonl").symlink_to(samples)
    for data in (samples, link):
        with pytest.raises(BothwaysError, match=r"would delete .*samples\.jsonl"):
            bothways.train(
                "causal", folder, out=run, overwrite=True, **QUICK | {"data": story, keyword: data}
            )
    kept = samples.rename(run / "mine.jsonl")
    bothways.train("causal", folder, out=run, overwrite=True, **QUICK | {"data": story, keyword: kept})
    assert kept.exists()


@pytest.mark.parametrize("error", [KeyError("validation_loss"), SystemExit()])
def test_a_callbacks_error_costs_no_step_and_changed_data_is_noticed(folder, story, tmp_path, error):
    def failing(line):
        raise error

    data, run = shutil.copy(story, tmp_path), tmp_path / "run"
    with pytest.raises(type(error), match="saved at step 3"):
        bothways.train(
            "causal", folder, data=data, out=run, callbacks=[failing], log_every=3, **QUICK | {"steps": 5}
        )
    with open(data, "a") as file:  # noqa: PTH123
        file.write(" The end.")
    os.utime(data, (later := (run / "tokens").stat().st_mtime + 1, later))
    with pytest.raises(BothwaysError, match="trained on other text"):
        bothways.train("causal", out=run, resume=True)
    shutil.copy(story, data)
    assert [line["step"] for line in bothways.train("causal", out=run, resume=True).history] == [3, 5]
