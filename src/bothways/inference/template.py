"""Reading the markup of `fill` (gaps) and of `score` (marked spans).

A backslash matters only directly before markup, so paths and code come through untouched.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import regex

from bothways import limits
from bothways.config import FillSettings
from bothways.errors import BothwaysError

# Invisible characters inside words: the soft hyphen, the Mongolian vowel separator, and the joiners.
JOINER = r"[\u00ad\u180e\u200c\u200d\u2060]"
# Letters and digits, joined by one of those, an inner apostrophe, hyphen or underscore, or a number's point.
WORD = (
    r"[\p{L}\p{N}](?:[\p{L}\p{N}\p{M}]|['’_-][\p{L}\p{N}]|(?<=\p{N})[.,:]\p{N}|"
    rf"{JOINER}{{1,2}}[\p{{L}}\p{{N}}\p{{M}}])*"
)
BETWEEN_WORDS = ",? "
ANYTHING = r"(?s)."
UNSEEN = r"\s\p{Z}\p{C}"  # white space of any width, and control characters
LINE = r"[^\S\r\n]*\S[^\r\n]*"
# From a capital, a digit or an uncased letter to the first full stop that is not in a title or a number.
SENTENCE = (
    r"[\"“‘'(]?[\p{Lu}\p{N}\p{Lo}]"
    r"(?:[^.!?。！？\p{Z}\p{C}]|[ ](?=\S)|(?<=\b(?:Mrs?|Ms|Dr|St|[A-HJ-Z]))\.|(?<=\p{N})\.\p{N})+"
    r"(?:(?<!\b(?:Mrs?|Ms|Dr|St|[A-HJ-Z]))(?<=\S \S+ \S+)[.!?]|[。！？])[\"”’')]?"
)

TOKENS_PER_WORD = 8
TOKENS_PER_CHARACTER = 4  # the most bytes that UTF-8 needs
FREE_TOKENS = 16
LINE_TOKENS = 48
SENTENCE_TOKENS = 48
UNDERSCORES = "_{3,}"
BACKSLASHES = r"(?<!\\)(\\*+)"
BRACES = re.compile(r"\{((?:[^\\{}]|\\.)*+)\}", re.DOTALL)
LENGTH = re.compile(r"\s*(\d{1,9})\s*(?:,\s*(\d{1,9})\s*)?(?:(word|char|token|line)(?:acter)?s?)?\s*")
FORMS = "___{2}, ___{1,3}, ___{5 chars}, ___{2,4 tokens}, ___{2 lines}, ___{sentence} or ___{cat|dog}"


@dataclass(frozen=True)
class Gap:
    """A fill is one of `options`, or any text of at most `max_tokens` that matches `pattern`."""

    pattern: regex.Pattern[str] | None = None
    options: tuple[str, ...] = ()
    max_tokens: int = 0
    min_words: int = 1
    max_words: int | None = None
    min_lines: int = 1
    max_characters: int | None = None
    counted_tokens: range | None = None  # how many tokens of the filled text may overlap the fill
    is_line: bool = False  # the first token after it, such as a line break, says little about its fit
    is_sentence: bool = False

    @property
    def ends_a_word(self) -> bool:
        return self.max_words is not None

    def holds(self, text: str) -> bool:
        return self.pattern is not None and self.pattern.fullmatch(text) is not None

    def may_grow(self, text: str, tokens_left: int) -> bool:
        """Whether that many more tokens could make this the start of a fill."""
        if self.pattern is None or tokens_left < max(1, self.min_words - len(text.split())):
            return False
        missing_lines = self.min_lines - 1 - text.count("\n")
        if missing_lines > 0 and tokens_left < 2 * missing_lines:  # each needs a break and something after it
            return False
        if self.max_characters is not None and len(text) >= self.max_characters:
            return False
        return self.pattern.fullmatch(text, partial=True) is not None


def free_gap(max_tokens: int | None = None) -> Gap:
    return Gap(regex.compile(f"(?s)[{UNSEEN}]*[^{UNSEEN}].*"), max_tokens=max_tokens or FREE_TOKENS)


def line_gap(max_tokens: int | None = None, low: int = 1, high: int = 1) -> Gap:
    pattern = regex.compile(rf"{LINE}(?:\r?\n{LINE}){{{max(low, 1) - 1},{high - 1}}}")
    limit = max(max_tokens or min(LINE_TOKENS * high, limits.GAP_TOKENS), 2 * low - 1)
    return Gap(pattern, _empty_if(low), limit, min_lines=low, is_line=True)


def sentence_gap(max_tokens: int | None = None) -> Gap:
    return Gap(
        regex.compile(SENTENCE), max_tokens=max_tokens or SENTENCE_TOKENS, is_line=True, is_sentence=True
    )


def word_gap(low: int, high: int, max_tokens: int | None = None) -> Gap:
    fewest = max(low, 1)
    pattern = f"{WORD}(?:{BETWEEN_WORDS}{WORD}){{{fewest - 1},{high - 1}}}"
    limit = max(max_tokens or TOKENS_PER_WORD * high, fewest)
    return Gap(regex.compile(pattern), _empty_if(low), limit, min_words=fewest, max_words=high)


def character_gap(low: int, high: int) -> Gap:
    pattern = regex.compile(f"{ANYTHING}{{{max(low, 1)},{high}}}")
    return Gap(pattern, _empty_if(low), TOKENS_PER_CHARACTER * high, max_characters=high)


def token_gap(low: int, high: int) -> Gap:
    return Gap(regex.compile(ANYTHING + "+"), _empty_if(low), high, counted_tokens=range(low, high + 1))


def choice_gap(options: list[str]) -> Gap:
    return Gap(options=tuple(dict.fromkeys(options)))


def nonspace_gap(count: int) -> Gap:
    """That many runs of anything but white space: the alternatives to a word with its punctuation."""
    return Gap(
        regex.compile(rf"\S+(?: \S+){{{count - 1}}}"),
        max_tokens=TOKENS_PER_WORD * count,
        min_words=count,
        max_words=count,
    )


def _empty_if(low: int) -> tuple[str, ...]:
    return ("",) if low == 0 else ()


@dataclass(frozen=True)
class Template:
    """literals[0], gaps[0], literals[1], ..., gaps[-1], literals[-1]."""

    source: str
    literals: tuple[str, ...]
    gaps: tuple[Gap, ...]

    def render(self, fills: Sequence[str]) -> tuple[str, list[list[int]]]:
        """The text as far as these fills reach, and where each of them lies in it."""
        text, offsets = self.literals[0], []
        for fill, literal in zip(fills, self.literals[1:], strict=False):
            offsets.append([len(text), len(text) + len(fill)])
            text = attach(text, fill, literal)
        return text, offsets


def attach(left: str, fill: str, right: str) -> str:
    """An empty fill takes one of the two spaces around it along."""
    if not fill and left.endswith(" ") and right.startswith(" "):
        return left + right[1:]
    return left + fill + right


def read_template(
    text: str | None,
    settings: FillSettings,
    prefix: str = "",
    suffix: str = "",
    choices: Sequence[str] | None = None,
) -> Template:
    """The prefix, suffix and choices are taken as they are. With no text, one gap lies between the two."""
    marked = parse_template(
        settings.gap or "___" if text is None else text, settings.gap, settings.max_tokens
    )
    for part in (prefix, suffix):
        limits.check_text(part)
    first, *middle, last = marked.literals
    template = Template(
        prefix + marked.source + suffix, (prefix + first, *middle, last + suffix), marked.gaps
    )
    return template if choices is None else _with_choices(template, choices)


def _with_choices(template: Template, choices: Sequence[str]) -> Template:
    if len(template.gaps) > 1 or template.gaps[0].pattern is None:
        raise BothwaysError(
            "The options need a text with one gap that lists none", "mark it with a plain ___"
        )
    if not 1 <= len(choices) <= limits.GAP_OPTIONS:
        raise BothwaysError(f"The gap has {len(choices):,} options", f"give from 1 to {limits.GAP_OPTIONS:,}")
    return replace(template, gaps=(choice_gap([*map(limits.check_text, choices)]),))


def parse_template(text: str, marker: str | None = None, max_tokens: int | None = None) -> Template:
    limits.check_text(text)
    finder = re.compile(f"{BACKSLASHES}({_marker_pattern(marker)})")
    found: list[Gap] = []
    literals: list[list[str]] = [[]]
    at = 0
    while match := finder.search(text, at):
        backslashes, escaped = divmod(len(match[1]), 2)
        literals[-1].append(text[at : match.start()] + "\\" * backslashes)
        at = match.end()
        if escaped:
            literals[-1].append(match[2])
            continue
        if len(found) == limits.GAPS:
            raise BothwaysError(
                f"The text has more than {limits.GAPS} gaps", "split it, for example with --lines"
            )
        if text.startswith("{", at):
            gap, at = _read_braces(text, at, max_tokens)
        else:
            gap, at = free_gap(max_tokens), at + text.startswith("\\{", at)
        found.append(gap)
        literals.append([])
    literals[-1].append(text[at:])
    if not found:
        raise BothwaysError(
            "The text has no gap",
            f"write {marker or '___'} where text is missing, or name your marker with --gap",
        )
    return Template(text, tuple(map("".join, literals)), tuple(found))


def parse_spans(text: str) -> tuple[str, list[tuple[int, int]]]:
    """The text without its [[marks]], and where the marked spans lie in that."""
    limits.check_text(text)
    parts, spans, length, at, opened = [], [], 0, 0, None
    for match in re.finditer(BACKSLASHES + r"(\[\[|\]\](?!\]))", text):
        backslashes, escaped = divmod(len(match[1]), 2)
        # A ]] that closes nothing is common in code and formulas, and is text.
        is_text = escaped or (match[2] == "]]" and opened is None)
        parts.append(text[at : match.start()] + "\\" * backslashes + (match[2] if is_text else ""))
        length, at = length + len(parts[-1]), match.end()
        if is_text:
            continue
        if match[2] == "]]" and opened is not None:
            spans.append((opened, length))
            opened = None
        elif opened is None:
            opened = length
        else:
            raise BothwaysError(
                f"A span opens inside another at character {match.start(2)}", "close the first with ]]"
            )
    if opened is not None:
        raise BothwaysError("A [[ is never closed", "end the span with ]], or write \\[[ for plain brackets")
    plain = "".join(parts) + text[at:]
    if any(not plain[start:end].strip() for start, end in spans):
        raise BothwaysError("A marked span is empty", "put words between [[ and ]]")
    return plain, spans


def _marker_pattern(marker: str | None) -> str:
    if marker is None:
        return UNDERSCORES
    # People draw a blank at any length, so a longer run of a one-character marker is still one gap.
    return re.escape(marker) + ("+" if len(set(marker)) == 1 else "")


def _read_braces(text: str, at: int, max_tokens: int | None) -> tuple[Gap, int]:
    braces = BRACES.match(text, at)
    if braces is None:
        raise BothwaysError(
            f"The {{ at character {at} is never closed", "add }, or write \\{ for a plain brace"
        )
    inside = braces[1]
    if inside.strip() == "line":
        return line_gap(max_tokens), braces.end()
    if inside.strip() == "sentence":
        return sentence_gap(max_tokens), braces.end()
    if length := LENGTH.fullmatch(inside):
        low, high = int(length[1]), int(length[2] or length[1])
        return _gap_of_length(low, high, length[3] or "word", max_tokens), braces.end()
    options = _split_options(inside)
    if len(options) < 2:
        raise BothwaysError(f"Cannot read the gap {braces[0][:40]!r}", f"write one like {FORMS}")
    if not all(options):
        raise BothwaysError(f"The gap {braces[0][:40]!r} has an empty option", "remove the stray |")
    if len(options) > limits.GAP_OPTIONS:
        raise BothwaysError(f"A gap has {len(options):,} options", f"give at most {limits.GAP_OPTIONS:,}")
    return choice_gap(options), braces.end()


def _gap_of_length(low: int, high: int, unit: str, max_tokens: int | None) -> Gap:
    limit = {
        "word": limits.GAP_WORDS,
        "char": limits.GAP_CHARACTERS,
        "token": limits.GAP_TOKENS,
        "line": limits.GAP_LINES,
    }[unit]
    if low > high:
        raise BothwaysError(f"The gap {{{low},{high}}} runs backwards", "put the smaller number first")
    if not 1 <= high <= limit:
        raise BothwaysError(f"A gap asks for {high:,} {unit}s", f"its upper length must be from 1 to {limit}")
    if unit == "word":
        return word_gap(low, high, max_tokens)
    if unit == "line":
        return line_gap(max_tokens, low, high)
    return character_gap(low, high) if unit == "char" else token_gap(low, high)


def _split_options(inside: str) -> list[str]:
    pieces: list[list[str]] = [[]]
    for piece in re.findall(r"\\[|{}\\]|.", inside, re.DOTALL):
        if piece == "|":
            pieces.append([])
        else:
            pieces[-1].append(piece[-1])
    options = ["".join(option) for option in pieces]
    # "cat | dog" is spaced for the eye, while the space in "ed| home" is meant.
    spaced = all(a.endswith(" ") and b.startswith(" ") for a, b in pairwise(options))
    return [option.strip(" ") for option in options] if spaced else options
