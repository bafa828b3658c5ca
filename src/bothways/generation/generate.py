"""From a prompt to its continuation, by the decoder that suits the model."""

from collections.abc import Iterable, Iterator

from bothways.corpus.prompts import chat_prompt
from bothways.decode.batch import failing
from bothways.decode.chooser import seed_for
from bothways.decode.decoder import Decoder
from bothways.decode.jobs import Job, run_jobs
from bothways.errors import BothwaysError
from bothways.generation.decoders import block_by_block, left_to_right, whole_canvas
from bothways.generation.writing import Watcher, Writing
from bothways.methods import MLM, Block, Diffusion
from bothways.results import GenerateResult
from bothways.settings.generation import GenerateSettings


def generate_all(
    decoder: Decoder,
    prompts: Iterable[str | BothwaysError],
    settings: GenerateSettings,
    watch: Watcher | None = None,
) -> Iterator[GenerateResult | BothwaysError]:
    _check(decoder, settings)
    jobs = (
        failing(p) if isinstance(p, BothwaysError) else _generate(decoder, p, settings, watch)
        for p in prompts
    )
    return run_jobs(decoder, jobs)


def _generate(
    decoder: Decoder, prompt: str, settings: GenerateSettings, watch: Watcher | None
) -> Job[GenerateResult]:
    vocabulary, method, context = decoder.vocabulary, decoder.method, decoder.network.context
    tokens = (
        chat_prompt(vocabulary, prompt, settings.system)
        if settings.chat
        else vocabulary.encode(prompt).tokens
    )
    if context is not None and len(tokens) >= context - 1:
        raise BothwaysError(
            f"The prompt has {len(tokens):,} tokens and the model's context is {context:,}; shorten it."
        )
    decoder.expected_tokens += settings.max_tokens
    writing, first = Writing(vocabulary, tokens, settings, seed_for(prompt, settings.seed), watch), 0
    unit = method.block_size if isinstance(method, Block) else 1
    room = max(unit, (decoder.window - 1) // unit * unit)
    while writing.finish is None:
        # A full window gives up its older half at once, so that a cache lasts.
        if len(writing.tokens) >= first + room:
            first = min(len(writing.tokens), len(writing.tokens) - room // 2 + unit - 1) // unit * unit
        end = min(writing.limit + 1, first + room)  # a canvas keeps a mask to spare, for the text to end at
        if isinstance(method, Block):
            yield from block_by_block(decoder, writing, first, end, unit, bool(method.shift))
        elif isinstance(method, Diffusion | MLM):
            yield from whole_canvas(
                decoder, writing, first, end, isinstance(method, Diffusion) and bool(method.shift)
            )
        else:
            yield from left_to_right(decoder, writing, first, end)
    count = len(writing.tokens) - writing.start
    return GenerateResult(
        prompt, writing.text, count, writing.passes, writing.finish, settings.is_approximate, first > 0
    )


def _check(decoder: Decoder, settings: GenerateSettings) -> None:
    """A switch that would do nothing is refused."""
    has_canvas = isinstance(decoder.method, Diffusion | MLM)
    if not has_canvas and (settings.is_approximate or settings.block is not None):
        flag = "--block" if settings.block is not None else f"--cache {settings.cache}"
        raise BothwaysError(f"{flag} is for a model with full attention, such as a diffusion run; drop it.")
    is_parallel = settings.threshold is not None or (settings.per_pass or 1) > 1
    if is_parallel and not (has_canvas or isinstance(decoder.method, Block)):
        raise BothwaysError(
            "This model writes one token a pass; for more, name a run of `bothways train block`."
        )
    if settings.chat and not decoder.vocabulary.tokenizer.chat_template and decoder.record is None:
        raise BothwaysError(
            "This model has no chat template; drop --chat, or use an instruction-tuned model."
        )
