"""Turning prompts and conversations into tokens, exactly as the model's chat template writes them."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, takewhile
from operator import eq
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bothways.errors import BothwaysError, attempt, first_line, suggest
from bothways.files.conversation import ROLES, Conversation, Message
from bothways.files.text import TextFile
from bothways.runs import RunRecord

if TYPE_CHECKING:
    from bothways.corpora.passages import Passage
    from bothways.graphs.graph import Graph
    from bothways.model.tokenizer import Encoding, Tokenizer


# For a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{{ BOS }}{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: "
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ (call.function or call) | tojson }}</tool_call>"
    "{% endfor %}"
    "{% if message.role == 'assistant' %}{{ EOS }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
SPOKEN_KEYS = ("content", "tool_calls", "reasoning_content", "reasoning", "thinking")
PRIVATE_USE = 0xF0000
PROBE = "Zqx"


@dataclass(frozen=True)
class Turn:
    """One answer and all that comes before it. Its first token takes the place of BOS."""

    tokens: list[int]
    prompt: int
    end: int | None = None  # the token that ends it, if that takes the place of EOS
    left_out: tuple[str, ...] = ()  # what the template ignored, since the answer before
    graph: "Graph | None" = None
    is_as_prompted: bool = True  # whether it begins with the template's generation prompt


def prompt_and_response(tokenizer: "Tokenizer", passage: "Passage") -> tuple[list[int], list[int]]:
    """With no template. The response ends with the end-of-text token."""
    prompt = passage.prompt or ""
    return split_tokens(tokenizer, prompt, separator(prompt, passage.text) + passage.text, tokenizer.eos)


def given_text(tokenizer: "Tokenizer", passage: "Passage") -> str:
    """The prompt without any end of it, such as a space, that shares a token with the response."""
    prompt = passage.prompt or ""
    encoding = tokenizer.encode(prompt + separator(prompt, passage.text) + passage.text)
    return prompt[: max((end for end in encoding.ends if end <= len(prompt)), default=0)]


def graph_on_tokens(tokenizer: "Tokenizer", passage: "Passage") -> "Graph | None":
    if passage.graph is None or passage.prompt is None:
        return None
    prompt = passage.prompt
    between = separator(passage.prompt, passage.text)
    moved = [
        (start, end) if start < len(prompt) else (start + len(between), end + len(between))
        for start, end in passage.graph.concepts
    ]
    text = prompt + between + passage.text
    encoding = tokenizer.encode(text)
    return replace(passage.graph, concepts=moved).on_tokens(encoding.starts, encoding.ends, text)


def separator(prompt: str, response: str) -> str:
    return " " if prompt and not (prompt[-1].isspace() or response[:1].isspace()) else ""


def split_tokens(tokenizer: "Tokenizer", prompt: str, response: str, end: int) -> tuple[list[int], list[int]]:
    """Tokenised as one text, as it will be read. A token that reaches into the response belongs to it."""
    encoding = tokenizer.encode(prompt + response)
    given = sum(token_end <= len(prompt) for token_end in encoding.ends)
    return encoding.tokens[:given], [*encoding.tokens[given:], end]


def read_template(name: str) -> str:
    """The chat template in a Jinja file, or that of another model."""
    path = Path(name).expanduser()
    if path.is_file():
        with TextFile(str(path)) as file:
            template: Any = "".join(file).replace("\r\n", "\n")
    elif path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".txt"):
        raise BothwaysError(f"Cannot open {name}: No such file", "check the path")
    else:
        from bothways.model.description import load_description

        template = load_description(name).tokenizer.chat_template
    if not isinstance(template, str) or "messages" not in template:
        raise BothwaysError(f"{name} has no chat template", "name a .jinja file, or a model that has one")
    return template


class Chat:
    """A tokenizer with a chat template, which is its own unless one is given, and the template's keywords."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        template: str | None = None,
        keywords: Mapping[str, Any] | None = None,
        adds_bos: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self._keywords = dict(keywords or {})
        self._adds_bos = adds_bos
        self.has_own_template = bool(template or tokenizer.pretrained.chat_template)
        self.template = template or tokenizer.pretrained.chat_template or self._plain_template()
        self._words = set(re.findall(r"\w+", str(self.template)))
        unknown = [name for name in self._keywords if name not in self._words]
        if unknown:
            raise BothwaysError(
                f"The chat template has no keyword {unknown[0]!r}{suggest(unknown[0], self._words)}",
                "drop it from --chat-template-kwargs",
            )

    @classmethod
    def of_run(
        cls,
        tokenizer: "Tokenizer",
        record: RunRecord | None,
        template: str | None = None,
        keywords: Mapping[str, Any] | None = None,
    ) -> "Chat":
        """A run chats as it was trained to, apart from what is given here."""
        if template is not None or record is None:
            return cls(tokenizer, template and read_template(template), keywords)
        stored = record.settings.get("chat_template_kwargs") or {}
        return cls(tokenizer, None, {**stored, **(keywords or {})}, record.bos_before_chat)

    @cached_property
    def end_of_turn(self) -> int:
        """The first special token after an answer. Some templates write one only if another turn follows."""
        roles = ("user", "assistant", "user")
        probe = Conversation(
            [{"role": role, "content": PROBE * (role == "assistant") or "a"} for role in roles]
        )
        for stop in (2, 3):
            text = str(attempt(self.render, probe.up_to(stop), False))
            found = self._any_special.search(text.partition(PROBE)[2])
            if found:
                return self.tokenizer.special_tokens[found[0]]
        return self.tokenizer.eos

    @cached_property
    def ends(self) -> frozenset[int]:
        return self.tokenizer.eos_tokens | {self.end_of_turn}

    @cached_property
    def markup(self) -> dict[int, str]:
        """The special tokens that an answer may hold, such as those around a tool call.

        A model writes some that its template never does, so only those that are never text are left out.
        """
        tokenizer = self.tokenizer
        pretrained = self.tokenizer.pretrained
        never = {tokenizer.bos, tokenizer.unknown, pretrained.pad_token_id, pretrained.mask_token_id}
        written = set(self._any_special.findall(str(self.template)))
        return {
            token: name
            for name, token in tokenizer.special_tokens.items()
            if name in written or not (token in never or "reserved" in name)
        }

    def prompt(self, conversation: Conversation) -> list[int]:
        """The tokens before the next answer. If the last message is the assistant's, that answer goes on."""
        masked, restore = self._masked(conversation)
        if self._left_out_of_history(masked):
            apart = masked.with_calls_apart()  # Llama 3's template writes a text or a call, and not both
            masked = apart if attempt(self._left_out_of_history, apart) == () else masked
            self.require_whole(masked)
        text = self.render(masked, not masked.is_begun, continue_final_message=masked.is_begun)
        return self._encoded(text, restore).tokens

    def require_whole(self, conversation: Conversation) -> None:
        """Refuse a conversation of which the template would leave something out."""
        left_out = self._left_out_of_history(conversation)
        if left_out:
            raise BothwaysError(
                f"The chat template cannot render {left_out[0]}", "drop that, or give another --chat-template"
            )

    def _left_out_of_history(self, conversation: Conversation) -> tuple[str, ...]:
        return self._left_out(conversation, range(len(conversation.messages)), is_history=True)

    def before_question(self) -> list[int]:
        """The tokens before the text of a user's first message."""
        text = self.render(Conversation([{"role": "user", "content": PROBE}]), False)
        return self._encoded(text.partition(PROBE)[0].rstrip(" "), {}).tokens or [self.tokenizer.bos]

    def turns(self, passage: "Passage") -> Iterator[Turn]:
        """Each answer as the last message, which is how the model meets it when it generates."""
        assert passage.conversation is not None
        (masked, restore) = self._masked(passage.conversation)
        since = 0
        answers = masked.answers
        for at in answers:
            so_far = masked.up_to(at + 1)
            opening = self.render(masked.up_to(at), True)
            prompt = self._encoded(opening, restore).tokens
            text = self.render(so_far, False)
            whole = self._encoded(text, restore)
            given = sum(takewhile(bool, map(eq, prompt, whole.tokens)))
            if not 0 < given < len(whole.tokens):
                raise BothwaysError("The chat template drops the answer", "give another --chat-template")
            graph = passage.graph if at == answers[-1] else None
            graph = graph and _graph_in(graph, so_far, text, whole)
            left_out = self._left_out(so_far, range(since, at + 1), is_history=False)
            left_out += self._unknown_roles(so_far.messages[since:])
            tokens = whole.tokens[:given] + self._closed(whole.tokens[given:])
            yield Turn(tokens, given, tokens[-1], left_out, graph, text.startswith(opening))
            since = at + 1

    def _encoded(self, text: str, restore: Mapping[int, int]) -> "Encoding":
        encoding = self.tokenizer.encode_rendered(text, restore)
        bos = self.tokenizer.bos
        if not self._adds_bos or encoding.tokens[:1] == [bos]:
            return encoding
        return type(encoding)([bos, *encoding.tokens], [0, *encoding.starts], [0, *encoding.ends])

    def _unknown_roles(self, messages: list[Message]) -> tuple[str, ...]:
        """Many templates write out any role at all, but what it says would not be learned."""
        roles = dict.fromkeys(message["role"] for message in messages)
        return tuple(f"the role {role!r}" for role in roles if role not in (*ROLES, *self._words))

    def _closed(self, answer: list[int]) -> list[int]:
        """Up to the token that stops generation. What follows it would never be generated."""
        ends = [at for at, token in enumerate(answer) if token in self.ends]
        if ends:
            return answer[: ends[0] + 1]
        return [*answer, self.end_of_turn]

    def render(self, conversation: Conversation, add_generation_prompt: bool, **options: bool) -> str:
        try:
            text: str = self.tokenizer.pretrained.apply_chat_template(
                conversation.messages,
                tools=conversation.tools,
                chat_template=self.template if isinstance(self.template, str) else None,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **options,
                **self._keywords | conversation.keywords,
            )
        except Exception as error:  # a template may raise anything
            raise BothwaysError(
                f"The chat template refuses it ({first_line(error)})",
                "correct its messages, or give another --chat-template",
            ) from None
        return text

    def _left_out(self, conversation: Conversation, indices: range, is_history: bool) -> tuple[str, ...]:
        """What makes no difference to the text. Many templates drop earlier reasoning on purpose."""
        variants = (
            [("tools", replace(conversation, tools=None))] if conversation.tools and 0 in indices else []
        )
        shown = self._shown_contents(conversation, indices)
        for at in indices:
            message = conversation.messages[at]
            is_earlier = is_history or at < indices[-1]
            for key in filter(message.get, SPOKEN_KEYS[:2] if is_earlier else SPOKEN_KEYS):
                if key == "content" and at in shown:
                    continue
                without = {name: value for name, value in message.items() if name != key}
                name = f"{message['role']} messages" if key == "content" else key
                changed = without | (
                    {"content": PROBE + message["content"] + PROBE} if key == "content" else {}
                )
                variants.append((name, conversation.with_message(at, changed)))
        text = self.render(conversation, False)
        ignored = [name for name, variant in variants if attempt(self.render, variant, False) == text]
        return tuple(
            dict.fromkeys(
                [*ignored, *(keyword for keyword in conversation.keywords if keyword not in self._words)]
            )
        )

    def _shown_contents(self, conversation: Conversation, indices: range) -> set[int]:
        """The messages whose contents certainly reach the text, from one rendering and not one for each."""
        messages = [
            message | {"content": f"{message['content']}{PROBE}{at}{PROBE}"}
            if at in indices and message.get("content")
            else message
            for at, message in enumerate(conversation.messages)
        ]
        text = attempt(self.render, replace(conversation, messages=messages), False)
        return (
            set(map(int, re.findall(rf"{PROBE}(\d{{1,6}}){PROBE}", text))) if isinstance(text, str) else set()
        )

    def _masked(self, conversation: Conversation) -> tuple[Conversation, dict[int, int]]:
        """So that no message can inject a special token, the first character of any lookalike is swapped.

        The table swaps them back.
        """
        everything = json.dumps(conversation.as_fields(), ensure_ascii=False)
        spare = (chr(code) for code in count(PRIVATE_USE) if chr(code) not in everything)
        firsts = sorted({name[0] for name in self._any_special.findall(everything)})
        swap = dict(zip(firsts, spare, strict=False))

        def masked(value: Any) -> Any:
            if isinstance(value, dict):
                return {masked(key): masked(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(masked, value))
            if isinstance(value, str):
                return self._any_special.sub(lambda found: swap[found[0][0]] + found[0][1:], value)
            return value

        if swap:
            conversation = Conversation(*masked(list(vars(conversation).values())))
        return conversation, {ord(stand_in): ord(first) for first, stand_in in swap.items()}

    @cached_property
    def _any_special(self) -> re.Pattern[str]:
        names = sorted(self.tokenizer.special_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    def _plain_template(self) -> str:
        tokenizer = self.tokenizer
        bos, eos = map(json.dumps, tokenizer.pretrained.convert_ids_to_tokens([tokenizer.bos, tokenizer.eos]))
        return re.sub("BOS|EOS", lambda found: bos if found[0] == "BOS" else eos, PLAIN_TEMPLATE)


def _graph_in(graph: "Graph", conversation: Conversation, text: str, encoding: "Encoding") -> "Graph | None":
    """From offsets in the passage to tokens after the first. None if the template rewrote a concept."""
    contents = [message["content"] for message in conversation.messages]
    shifts = []
    origin = len("\n".join(contents[:-1])) + len(contents[-1])
    end = len(text)
    # From the end, since a default system message may hold the same words.
    for at in reversed(range(len(contents))):
        content = contents[at]
        origin -= len(content) + (at < len(contents) - 2)
        if content.strip() and (found := text.rfind(content.strip(), 0, end)) >= 0:
            first = origin + len(content) - len(content.lstrip())
            shifts.append((origin, origin + len(content), found - first))
            end = found
    moved = [
        (start + shift, stop + shift)
        for start, stop in graph.concepts
        for low, high, shift in shifts
        if low <= start < high
    ]
    if len(moved) < len(graph.concepts):
        return None
    return replace(graph, concepts=moved).on_tokens(encoding.starts[1:], encoding.ends[1:], text)
