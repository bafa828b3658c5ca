"""Concept graphs: what one is, how a file holds it, and the rules that make one."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from typing import Any

from bothways import limits
from bothways.errors import BothwaysError

# A concept graph, over the characters of a prompt and its response or over their tokens.

Interval = tuple[int, int]  # half-open, in the prompt followed by the response


@dataclass(frozen=True)
class Graph:
    concepts: list[Interval]
    edges: list[tuple[int, int]]  # (cause, effect), by their places in `concepts`
    spurious: list[int] = field(default_factory=list)  # these go with an effect, but do not cause it

    def causes(self, effect: int) -> list[int]:
        return [cause for cause, other in self.edges if other == effect]

    @property
    def effects(self) -> list[int]:
        return sorted({effect for _, effect in self.edges})

    def cycle(self) -> list[int]:
        """The concepts on one, or nothing."""
        sorter: TopologicalSorter[int] = TopologicalSorter()
        for cause, effect in self.edges:
            sorter.add(effect, cause)
        try:
            sorter.prepare()
        except CycleError as error:
            return list(error.args[1])
        return []

    def on_tokens(self, starts: Sequence[int], ends: Sequence[int], text: str) -> "Graph":
        """A concept gets every token that covers any of it, apart from white space."""
        spans = []
        for start, end in self.concepts:
            near = range(bisect_right(ends, start), bisect_left(starts, end))
            overlapping = [at for at in near if text[max(starts[at], start) : min(ends[at], end)].strip()]
            spans.append((overlapping[0], overlapping[-1] + 1) if overlapping else (0, 0))
        return replace(self, concepts=spans)

    def flat(self) -> list[int]:
        return [len(self.concepts), *(number for pair in (*self.concepts, *self.edges) for number in pair)]

    @classmethod
    def from_flat(cls, numbers: Sequence[int]) -> "Graph":
        pairs = list(zip(numbers[1::2], numbers[2::2], strict=True))
        return cls(pairs[: numbers[0]], pairs[numbers[0] :])


class GraphBuilder:
    """Writes a text and its graph together, for a generator."""

    def __init__(self) -> None:
        self.text = ""
        self._spans: dict[object, Interval] = {}

    def write(self, text: str, concept: object = None) -> None:
        if concept is not None:
            self._spans[concept] = len(self.text), len(self.text) + len(text)
        self.text += text

    def graph(self, edges: Sequence[tuple[object, object]], spurious: Sequence[object] = ()) -> Graph:
        place = {name: at for at, name in enumerate(self._spans)}
        numbered = [(place[cause], place[effect]) for cause, effect in edges]
        return Graph(list(self._spans.values()), numbered, [place[name] for name in spurious])


# A graph as a row of a file holds it. docs/graphs.md describes the format.

FORMAT = 1
NUMBERED = re.compile(r"(.+)#([1-9]\d{0,5})", re.DOTALL)
SHAPE = 'The graph is not like {"effect": ["cause", ...]}', "make it so"


def read_graph(fields: Mapping[str, Any], prompt: str, response: str) -> Graph | None:
    """None if the row has none."""
    causes, named, spurious = (_unpacked(fields.get(key)) for key in ("graph", "concepts", "spurious"))
    if causes is None and (important := _unpacked(fields.get("important"))):
        causes, named = _important(important, prompt, response)
    if causes is None or causes == {}:
        return None
    version = fields.get("format") or FORMAT
    if str(version).removesuffix(".0") != str(FORMAT):
        raise BothwaysError(
            f"The graph has format {str(version)[:20]}, and this bothways reads {FORMAT}", "upgrade it"
        )
    if not isinstance(causes, dict) or not isinstance(named or {}, dict):
        raise BothwaysError(*SHAPE)
    edges = [(cause, effect) for effect, its_causes in causes.items() for cause in _names(its_causes)]
    names = dict.fromkeys([*(name for edge in edges for name in edge), *_names(spurious), *(named or {})])
    if len(names) > limits.CONCEPTS:
        raise BothwaysError(
            f"The graph has {len(names):,} concepts, and the limit is {limits.CONCEPTS}", "merge some"
        )
    spans = {name: _found(name, (named or {}).get(name, name), prompt, response) for name in names}
    concepts = sorted(set(spans.values()))
    place = {name: concepts.index(span) for name, span in spans.items()}
    numbered = sorted({(place[cause], place[effect]) for cause, effect in edges})
    graph = Graph(concepts, numbered, [place[name] for name in _names(spurious)])
    cycle = graph.cycle()
    if cycle:
        name_of = {at: name for name, at in place.items()}
        raise BothwaysError(
            f"The graph has a cycle, {' -> '.join(_short(name_of[at]) for at in cycle)}", "break it"
        )
    if not any(concepts[effect][0] >= len(prompt) for effect in graph.effects):
        raise BothwaysError(
            "No effect with a cause is in the response, which is all that is learned", "add one"
        )
    return graph


def _important(listed: Any, prompt: str, response: str) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """The form of C²DLM's authors, a list of {effect: causes}. An effect may add a label to a bare target."""
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise BothwaysError('"important" is not like [{"effect": ["cause", ...]}]', "make it so")
    causes: dict[str, list[str]] = {}
    for effect, its_causes in (pair for item in listed for pair in item.items() if pair[1] is not None):
        causes.setdefault(effect, []).extend(_names(its_causes))
    whole = {"in": "response", "start": 0, "end": len(response)}
    labelled = (
        cause for cause in causes if cause.split()[-1:] == response.split()[-1:] and cause not in response
    )
    return causes, dict.fromkeys(labelled, whole)


def stored_graph(graph: Graph, prompt: str, response: str) -> dict[str, Any]:
    """The fields of a row.

    Each concept is named by its text, so that a person can read and correct the graph.
    """
    text, names, concepts = prompt + response, [], {}
    for start, end in graph.concepts:
        phrase, found = text[start:end], occurrences(text[start:end], prompt, response)
        if (start, end) in found and not NUMBERED.fullmatch(phrase):
            names.append(phrase if len(found) == 1 else f"{phrase}#{found.index((start, end)) + 1}")
        else:
            names.append(f"{phrase}@{start}")
            part, origin = ("prompt", 0) if start < len(prompt) else ("response", len(prompt))
            concepts[names[-1]] = {"in": part, "start": start - origin, "end": end - origin}
    edges = {names[effect]: [names[cause] for cause in graph.causes(effect)] for effect in graph.effects}
    others = {"concepts": concepts, "spurious": [names[at] for at in graph.spurious]}
    return {"graph": edges} | {key: value for key, value in others.items() if value}


def occurrences(text: str, prompt: str, response: str, loosely: bool = False) -> list[Interval]:
    """Whole words or numbers, if there are any: 4 is in neither 48 nor 4.5."""
    expression = r"\s+".join(map(re.escape, text.split())) if loosely else re.escape(text)
    for pattern in (rf"(?<!\w)(?<!\d[.,]){expression}(?!\w)(?![.,]\d)", expression):
        found = [
            (origin + match.start(), origin + match.end())
            for origin, part in ((0, prompt), (len(prompt), response))
            for match in re.finditer(pattern, part, re.IGNORECASE if loosely else 0)
        ]
        if found and text.strip():
            return found
    return []


def _found(name: str, where: Any, prompt: str, response: str) -> Interval:
    if isinstance(where, dict):
        part, start, end = (
            str(where.get("in")).strip().lower(),
            _offset(where.get("start")),
            _offset(where.get("end")),
        )
        size = len(prompt) if part == "prompt" else len(response) if part == "response" else -1
        if not 0 <= start < end <= size:
            raise BothwaysError(
                f"The concept {_short(name)} is not in the text", 'check its "in", "start" and "end"'
            )
        origin = 0 if part == "prompt" else len(prompt)
        return origin + start, origin + end
    if not isinstance(where, str):
        raise BothwaysError(
            f'The concept {_short(name)} is neither a text nor {{"in", "start", "end"}}', "make it one"
        )
    text = where.replace("\r\n", "\n")
    parts = NUMBERED.fullmatch(text)
    if parts:
        found, number = occurrences(parts[1], prompt, response), int(parts[2])
        if number <= len(found):
            return found[number - 1]
    found = occurrences(text, prompt, response)
    if not found:
        raise BothwaysError(f"The concept {_short(where)} is not in the text", "copy it exactly")
    if len(found) > 1:
        raise BothwaysError(
            f"The concept {_short(where)} is in the text {len(found)} times", "add #1, #2... to say which"
        )
    return found[0]


def _offset(value: Any) -> int:
    """A data frame may have made 8 into 8.0 or "8". Anything else is -1."""
    whole = re.fullmatch(r"([0-9]{1,9})(?:\.0)?", str(value))
    return int(whole[1]) if whole else -1


def _names(value: Any) -> list[str]:
    listed = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(name) in (str, int, float) for name in listed):
        raise BothwaysError(*SHAPE)
    return list(map(str, listed))


def _unpacked(value: Any) -> Any:
    """A CSV cell holds it as JSON."""
    try:
        return (json.loads(value) if value.strip() else None) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BothwaysError(*SHAPE) from None


def _short(name: str) -> str:
    return repr(name if len(name) <= 40 else name[:39] + "…")


# Concept graphs made by rule: from GSM8K's calculator annotations, or from the order of the steps.

NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+")
CALCULATION = re.compile(r"<<([^<>=]*)=([^<>=]*)>>")
FINAL = re.compile(r"####\s*(-?[\d,.]+)")
WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
MULTIPLES = {"twice": 2, "half": 0.5, "double": 2, "dozen": 12}
NUMBER_WORDS: dict[str, float] = {word: value for value, word in enumerate(WORDS.split())} | MULTIPLES
QUANTITY = re.compile(rf"{NUMBER.pattern}|\b(?:{'|'.join(NUMBER_WORDS)})\b", re.IGNORECASE | re.ASCII)

# From a prompt and a response to the response to train on, and its graph.
Rule = Callable[[str, str], tuple[str, Graph]]


def calculator(prompt: str, response: str) -> tuple[str, Graph]:
    """In GSM8K's <<48/2=24>>, each operand is the latest earlier result, or else quantity, of its value.

    One that is neither, such as 60 minutes an hour, has no edge. "Half" is a factor of 0.5 or a divisor
    of 2, and any other 2 only if the problem has none. The annotations leave the response.
    """
    known: dict[float, Interval] = {}
    for match in reversed(list(QUANTITY.finditer(prompt))):
        known[_value(match[0])] = match.span()
    half = next(
        (quantity.span() for quantity in QUANTITY.finditer(prompt) if quantity[0].casefold() == "half"), None
    )

    def source(operand: re.Match[str]) -> Interval | None:
        found, divides = (
            known.get(_value(operand[0])),
            operand.string[: operand.start()].rstrip().endswith("/"),
        )
        is_quantity = found is not None and found[0] < len(prompt)
        return (
            half or found
            if _value(operand[0]) == 2 and (found is None or (divides and is_quantity))
            else found
        )

    clean, edges, removed = CALCULATION.sub("", response), [], 0
    for match in CALCULATION.finditer(response):
        place, removed = match.start() - removed, removed + len(match[0])
        result, stated = NUMBER.search(match[2]), NUMBER.search(clean, place, place + 30)
        if result is None or stated is None or _value(stated[0]) != _value(result[0]):
            continue
        effect = len(prompt) + stated.start(), len(prompt) + stated.end()
        causes = map(source, NUMBER.finditer(match[1]))
        edges += [(cause, effect) for cause in causes if cause is not None and cause != effect]
        known[_value(result[0])] = effect
    final = FINAL.search(clean)
    if final and (number := NUMBER.search(clean, final.start(1))) and edges:
        effect = len(prompt) + number.start(), len(prompt) + number.end()
        edges += [(cause, effect) for cause in [known.get(_value(number[0]), effect)] if cause != effect]
    if not edges:
        raise BothwaysError("It has no <<calculation>> whose operands are in the text", "try --rules steps")
    graph = from_spans(edges)
    if len(graph.concepts) > limits.CONCEPTS:
        raise BothwaysError(
            f"It has over {limits.CONCEPTS} quantities, the limit for a graph", "try --rules steps"
        )
    return clean, graph


def steps(prompt: str, response: str) -> tuple[str, Graph]:
    """Each line, or in one line each sentence, is caused by the prompt and by every step before it."""
    has_lines = "\n" in response.strip()
    found = re.finditer(r"\S(?:.*\S)?" if has_lines else r"\S.*?(?:[.!?。](?=\s|$)|$)", response.rstrip())
    spans = [(len(prompt) + match.start(), len(prompt) + match.end()) for match in found]
    size = -(-len(spans) // limits.STEPS)  # a long derivation is read in stretches
    merged = [
        (spans[at][0], spans[min(at + size, len(spans)) - 1][1]) for at in range(0, len(spans), size or 1)
    ]
    parts = ([(0, len(prompt))] if prompt.strip() else []) + merged
    if len(parts) < 2:
        raise BothwaysError("It has no prompt and only one step", "give it more")
    return response, from_spans(list(combinations(parts, 2)))


def from_spans(edges: list[tuple[Interval, Interval]]) -> Graph:
    concepts = sorted({span for edge in edges for span in edge})
    place = {span: at for at, span in enumerate(concepts)}
    return Graph(concepts, list(dict.fromkeys((place[cause], place[effect]) for cause, effect in edges)))


def _value(written: str) -> float:
    return (
        NUMBER_WORDS[written.casefold()]
        if written.casefold() in NUMBER_WORDS
        else float(written.replace(",", ""))
    )


RULES: dict[str, Rule] = {"gsm8k": calculator, "steps": steps}
