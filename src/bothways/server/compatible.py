"""The routes that existing clients speak: OpenAI's completions and models, and llama.cpp's infill.

Clients send many fields that mean nothing here, so unknown ones are ignored.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any
from uuid import uuid4

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from bothways import limits
from bothways.errors import BothwaysError
from bothways.language_model import LanguageModel
from bothways.server.replies import answer, reply
from bothways.server.routes import Effort, Seed, Stops, Tokens
from bothways.server.worker import Send, Worker
from bothways.settings import DEFAULT_EFFORT
from bothways.settings.generation import GenerateSettings

OPENAI_TOKENS = 16  # its own default
# An editor sends whole files, and what lies far from the cursor costs time and changes little.
PREFIX_CHARACTERS = 2_000
SUFFIX_CHARACTERS = 300
SMALLEST_TOP_P = 0.001
STOP_TYPES = {"end": "eos", "stop": "word", "length": "limit"}


class Completion(BaseModel):
    model: Any = Field(None, description="Accepted and ignored.")
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=limits.SERVED_CHOICES)] | None = None
    suffix: str | None = None
    max_tokens: Tokens | None = None
    temperature: float | None = None
    top_p: float | None = None
    n: int | None = Field(None, ge=1, le=limits.SERVED_CHOICES)
    stop: Stops | None = None
    seed: Seed | None = None
    echo: bool | None = None
    logprobs: int | None = Field(None, description="Refused: /score gives log probabilities.")
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    effort: Effort = DEFAULT_EFFORT


class Extra(BaseModel):
    text: str


class Infill(BaseModel):
    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str = Field("", description="The start of the cursor's line, after input_prefix.")
    input_extra: list[Extra] = []
    n_predict: int = Field(-1, ge=-1)
    stop: Stops = []
    stream: bool = False
    effort: Effort = DEFAULT_EFFORT


@dataclass(frozen=True)
class Choice:
    text: str
    finish: str  # "end", "stop" or "length"
    tokens: int


def routes(worker: Worker) -> APIRouter:
    router, model, started = APIRouter(), worker.model, int(time.time())

    @router.get("/v1/models")
    async def models() -> Response:
        """The one model that is loaded, as OpenAI lists its own."""
        return reply(
            {
                "object": "list",
                "data": [{"id": model.name, "object": "model", "created": started, "owned_by": "bothways"}],
            }
        )

    @router.post("/v1/completions")
    async def completions(asked: Completion, request: Request) -> Response:
        """OpenAI's completions. With a suffix, the choices are the best fills."""
        prompts = asked.prompt if isinstance(asked.prompt, list) else [asked.prompt or ""]
        options = _options(asked, prompts)
        head = {
            "id": f"cmpl-{uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

        def work(send: Send) -> None:
            choices, usage = _complete(
                model, asked, prompts, options, lambda part: send(head | {"choices": [part]})
            )
            if not asked.stream:
                send(head | {"choices": choices, "usage": usage})
            elif (asked.stream_options or {}).get("include_usage"):
                send(head | {"choices": [], "usage": usage})

        return await answer(request, worker.results(request, work), bool(asked.stream), last="[DONE]")

    @router.post("/infill")
    async def infill(asked: Infill, request: Request) -> Response:
        """llama.cpp's infill: the best fill between a prefix and a suffix."""
        prefix = "".join(f"{extra.text}\n" for extra in asked.input_extra) + asked.input_prefix + asked.prompt
        stops = GenerateSettings.picked_from({"stop": asked.stop}).stop

        def work(send: Send) -> None:
            began, choice = time.perf_counter(), Choice("", "length", 0)
            if asked.n_predict:  # an editor sends 0 to warm a cache
                most = asked.n_predict if asked.n_predict > 0 else limits.SERVED_GAP_TOKENS
                [choice] = _fills(model, prefix, asked.input_suffix, 1, asked.effort, most, stops)
            timings = {"predicted_n": choice.tokens, "predicted_ms": 1000 * (time.perf_counter() - began)}
            ending = {"stop": True, "stop_type": STOP_TYPES[choice.finish], "tokens_predicted": choice.tokens}
            if asked.stream:
                send({"content": choice.text, "stop": False})
            send(
                {"content": "" if asked.stream else choice.text, "model": model.name, "timings": timings}
                | ending
            )

        return await answer(request, worker.results(request, work), asked.stream)

    return router


def _options(asked: Completion, prompts: list[str]) -> dict[str, Any]:
    """For `generate`. OpenAI's default is to sample at temperature 1."""
    if asked.logprobs is not None:
        raise BothwaysError("Completions have no logprobs here; use /score.")
    if len(prompts) * (asked.n or 1) > limits.SERVED_CHOICES:
        raise BothwaysError(
            f"The limit is {limits.SERVED_CHOICES} choices a request; send fewer prompts, or lower n."
        )
    if not asked.suffix and max(map(len, prompts)) > limits.SERVED_CHARACTERS:
        raise BothwaysError(f"The limit is {limits.SERVED_CHARACTERS:,} characters a prompt; shorten it.")
    temperature = 1.0 if asked.temperature is None else asked.temperature
    options = {
        "max_tokens": asked.max_tokens or OPENAI_TOKENS,
        "temperature": temperature,
        "stop": asked.stop or (),
    }
    if temperature and asked.top_p is not None:
        options["top_p"] = max(asked.top_p, SMALLEST_TOP_P)
    return options | {"stop": GenerateSettings.picked_from(options).stop}


def _complete(
    model: LanguageModel, asked: Completion, prompts: list[str], options: dict[str, Any], send: Send
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """The choices and the tokens used. In a stream, each new piece of a choice is sent as well."""
    choices: list[dict[str, Any]] = []
    echo, streamed, written = "", 0, 0

    def part(text: str, finish: str | None) -> dict[str, Any]:
        reason = finish and ("length" if finish == "length" else "stop")
        return {"index": len(choices), "text": text, "logprobs": None, "finish_reason": reason}

    def watch(text: str, later: object = None, finish: str | None = None) -> None:
        nonlocal streamed
        new, streamed = (echo + text)[streamed:], 0 if finish else len(echo + text)
        if asked.stream and (new or finish):
            send(part(new, finish))

    def continuations(prompt: str) -> Iterator[Choice]:
        for turn in range(asked.n or 1):
            seed = asked.seed + turn if asked.seed is not None and options["temperature"] else None
            result = model.generate(prompt, watch=watch, seed=seed, **options)
            yield Choice(result.text, result.finish, result.tokens)

    for prompt in prompts:
        echo = prompt * bool(asked.echo)
        limited = options["max_tokens"], options["stop"]
        for choice in (
            _fills(model, prompt, asked.suffix, asked.n or 1, asked.effort, *limited)
            if asked.suffix
            else continuations(prompt)
        ):
            watch(choice.text, finish=choice.finish)
            choices.append(part(echo + choice.text, choice.finish))
            written += choice.tokens
    given = sum(_count(model, prompt) + _count(model, asked.suffix or "") for prompt in prompts)
    return choices, {"prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written}


def _fills(
    model: LanguageModel, prefix: str, suffix: str, n: int, effort: int, most: int, stops: Sequence[str]
) -> Iterator[Choice]:
    """At the end of a line, the gap is the rest of that line."""
    gap = "___{line}" if not suffix or suffix[0] in "\r\n" else "___"
    prefix, suffix = prefix[-PREFIX_CHARACTERS:], suffix[:SUFFIX_CHARACTERS] or "\n"
    found = model.fill(
        gap, n=n, effort=effort, max_tokens=min(most, limits.SERVED_GAP_TOKENS), prefix=prefix, suffix=suffix
    )
    for [text] in (fill.gaps for fill in found.fills):
        cut = min((at for stop in stops if (at := text.find(stop)) >= 0), default=None)
        yield Choice(text[:cut], "end" if cut is None else "stop", _count(model, text[:cut]))


def _count(model: LanguageModel, text: str) -> int:
    return len(model._decoder.vocabulary.encode(limits.checked_text(text)).tokens)
