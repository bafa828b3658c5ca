"""Decode steps of a fixed shape. A traced graph stands in for CUDA's, which also fixes every address."""

import pytest
import torch
from engines import model_of, named
from torch.fx.experimental.proxy_tensor import make_fx

import bothways
from bothways.model import static

PROMPTS = ["She poured the coffee into her mug. He said", "The", "", "The dog", "A cat"]
CAUSAL, BLOCKS = bothways.Causal(), bothways.Block(block_size=4, shift=True)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def owned(method, family="llama", **settings):
    lm = model_of(method, family, **settings)
    lm._engine.owns_model, lm._engine.tokenizer.eos_tokens = True, frozenset()
    return lm


@pytest.fixture
def traced(monkeypatch):
    graphs = []

    def captured(_, step):
        step()
        graphs.append(make_fx(step)())
        return graphs[-1]

    monkeypatch.setattr(static, "GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr(static.StaticSteps, "_captured", captured)
    return graphs


@pytest.mark.parametrize(
    ("method", "family", "options"),
    [
        (CAUSAL, "llama", {}),
        (CAUSAL, "gemma2", {"temperature": 1, "seed": 0}),
        (BLOCKS, "mistral", {"per_pass": 2}),
        (bothways.GreenShell(), "llama", {}),
        (bothways.Diffusion(shift=True), "llama", {"cache": "dual", "block": 4}),
    ],
    ids=["causal", "sampled", "blocks", "shells", "dual"],
)
def test_replayed_steps_change_nothing_and_need_few_graphs(method, family, options, request):
    options = {"max_tokens": 24, "draft_slots": 0} | options
    expected = [*owned(method, family).generate_many(PROMPTS, **options)]
    graphs, lm = request.getfixturevalue("traced"), owned(method, family)
    assert [*lm.generate_many(PROMPTS, **options)] == expected
    assert 1 <= len(graphs) <= 3
    assert lm._engine.scheduler.static.replays >= expected[0].passes / 2
    assert [*lm.generate_many(PROMPTS[::-1], **options)] == expected[::-1]
    assert len(graphs) <= 5


def test_steps_with_drafts_are_replayed_too(request):
    expected = owned(CAUSAL, "gpt2").generate("The dog", max_tokens=24, draft_slots=0)
    graphs, found = (
        request.getfixturevalue("traced"),
        owned(CAUSAL, "gpt2").generate("The dog", max_tokens=24),
    )
    assert (found.text, found.passes < expected.passes, len(graphs) <= 3) == (expected.text, True, True)


def test_a_model_that_cannot_be_recorded_runs_as_it_is(traced, monkeypatch):
    def refuse(*_):
        raise RuntimeError("called a synchronizing CUDA operation")

    expected = owned(CAUSAL).generate("The", max_tokens=6)
    monkeypatch.setattr(static.StaticSteps, "_captured", refuse)
    lm = owned(CAUSAL)
    assert lm.generate("The", max_tokens=6) == expected
    steps = lm._engine.scheduler.static
    assert (steps.graph_error, steps.replays) == ("called a synchronizing CUDA operation", 0)


@pytest.mark.parametrize(("method", "family", "graphs"), [(CAUSAL, "gpt2", 1), (BLOCKS, "mistral", 2)])
def test_the_static_step_compiles_whole_once_a_shape_and_changes_nothing(method, family, graphs, monkeypatch):
    compiled = []
    monkeypatch.setattr(static, "BACKEND", lambda graph, _: compiled.append(graph) or graph.forward)
    lm = owned(method, family, num_hidden_layers=1)
    results = [
        [*lm.generate_many(PROMPTS, max_tokens=13, cache=kind, draft_slots=0)] for kind in ("static", "exact")
    ]
    assert results[0] == results[1]
    assert len(compiled) == graphs


@needs_cuda
@pytest.mark.parametrize("method", [CAUSAL, BLOCKS], ids=named)
@pytest.mark.parametrize("cache", ["exact", "static"])
def test_cuda_graphs_give_the_text_of_the_cpu(method, cache):
    lm, options = owned(method, to="cuda"), {"max_tokens": 30, "temperature": 1, "seed": 0}
    expected = [*owned(method).generate_many(PROMPTS, **options)]
    assert [*lm.generate_many(PROMPTS, cache=cache, **options)] == expected
    assert lm._engine.scheduler.static.replays > 10
