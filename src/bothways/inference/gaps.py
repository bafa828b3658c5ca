"""A gap is a pattern. Words, letters, digits, lines and options are all ways to write one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import regex

from bothways import limits
from bothways.errors import BothwaysError

# Invisible characters inside words: the soft hyphen, the Mongolian vowel separator, and the joiners.
JOINER = r"[\u00ad\u180e\u200c\u200d\u2060]"
# Letters and digits, joined by one of those, an inner apostrophe, hyphen or underscore, or a number's point.
WORD = (
    r"[\p{L}\p{N}](?:[\p{L}\p{N}\p{M}]|['’_-][\p{L}\p{N}]|(?<=\p{N})[.,:]\p{N}|"
    rf"{JOINER}{{1,2}}[\p{{L}}\p{{N}}\p{{M}}])*"
)
# These scripts put no spaces between words, so each of their characters gets a row.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
# Nor do Thai, Lao, Khmer and Burmese. Their letters mean nothing alone, so a row is a phrase between spaces.
UNSEGMENTED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=Complex_Context}]"
LETTER = r"(?:\p{L}\p{M}*+)"
LETTERS_OF_A_WORD = regex.compile(rf"[[\p{{L}}\p{{M}}]--{UNSEGMENTED}]{{0,32}}", regex.V1)
BETWEEN_WORDS = ",? "
ANYTHING = r"(?s:.)"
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
MATCH_SECONDS = 0.1  # for a pattern that a user wrote
MOST_REPEATS = 10_000  # the product of its counts, which compiling unrolls


@dataclass(frozen=True)
class Gap:
    """A fill is one of `options`, or any text of at most `max_tokens` that matches `pattern`."""

    pattern: regex.Pattern[str] | None = None
    options: tuple[str, ...] = ()
    max_tokens: int = 0
    min_words: int = 1
    max_words: int | None = None
    min_lines: int = 1
    max_characters: int | None = None  # accents aside
    counted_tokens: range | None = None  # how many tokens of the filled text may overlap the fill
    is_line: bool = False  # the first token after it, such as a line break, says little about its fit
    is_sentence: bool = False
    timeout: float | None = None
    inner: tuple[str, ...] = ()  # the known letters between the gaps of one word, if it stands for several

    @property
    def ends_a_word(self) -> bool:
        return self.max_words is not None

    def holds(self, text: str) -> bool:
        return bool(text) and self.pattern is not None and self._matches(self.pattern, text, partial=False)

    def may_grow(self, text: str, tokens_left: int) -> bool:
        """Whether that many more tokens could make this the start of a longer fill."""
        if self.pattern is None or tokens_left < max(1, self.min_words - len(text.split())):
            return False
        missing_lines = self.min_lines - 1 - text.count("\n")
        if missing_lines > 0 and tokens_left < 2 * missing_lines:  # each needs a break and something after it
            return False
        return self._matches(self._unfinished, text, partial=True)

    @cached_property
    def _unfinished(self) -> regex.Pattern[str]:
        """It never matches in full, so a partial match means that the pattern asked for more."""
        assert self.pattern is not None
        return regex.compile(f"(?:{self.pattern.pattern})(?!)")

    def _matches(self, pattern: regex.Pattern[str], text: str, partial: bool) -> bool:
        try:
            return pattern.fullmatch(text, partial=partial, timeout=self.timeout) is not None
        except TimeoutError:
            raise _too_slow() from None


def free_gap(max_tokens: int | None = None) -> Gap:
    return Gap(regex.compile(f"[{UNSEEN}]*[^{UNSEEN}]{ANYTHING}*"), max_tokens=max_tokens or FREE_TOKENS)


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


def character_gap(low: int, high: int, kind: str = ANYTHING) -> Gap:
    pattern = regex.compile(f"{kind}{{{max(low, 1)},{high}}}")
    return Gap(pattern, _empty_if(low), TOKENS_PER_CHARACTER * high, max_characters=high)


def letter_gap(low: int, high: int) -> Gap:
    return character_gap(low, high, LETTER)


def digit_gap(low: int, high: int) -> Gap:
    return character_gap(low, high, r"\d")


def lost_letters_gap(low: int, high: int, before: str, after: str) -> Gap:
    """Letters as an epigrapher counts them: a word may end anywhere among them, or where they meet a word."""
    opening, closing = (" ?" if neighbour.isalpha() else "" for neighbour in (before[-1:], after[:1]))
    pattern = regex.compile(f"{opening}{LETTER}(?: ?{LETTER}){{{low - 1},{high - 1}}}{closing}")
    return Gap(pattern, max_tokens=TOKENS_PER_CHARACTER * high, max_characters=2 * high + 1)


def regex_gap(written: str, max_tokens: int | None = None) -> Gap:
    counts = [int(count) for count in regex.findall(r"\{0*(\d{1,9})", written)]
    if len(written) > limits.PATTERN_CHARACTERS or math.prod(filter(None, counts)) > MOST_REPEATS:
        raise _too_slow()
    try:
        pattern = regex.compile(written)
        gap = Gap(pattern, max_tokens=max_tokens or LINE_TOKENS, timeout=MATCH_SECONDS)
        for character in {*written[:100], *"a0 "}:  # what makes an ambiguous repeat try every split
            gap.may_grow(character * 48 + "\0", 1)
    except (regex.error, RecursionError) as error:
        raise BothwaysError(
            f"Cannot read the regular expression {written[:40]!r} ({error})", "correct it"
        ) from None
    return replace(gap, options=("",)) if pattern.fullmatch("") else gap


def _too_slow() -> BothwaysError:
    return BothwaysError(
        "The regular expression would take too long", "shorten it, and do not nest its repeats"
    )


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


def word_start(text: str) -> str:
    """The letters that a text begins with, which belong to the word of a gap before it."""
    found = LETTERS_OF_A_WORD.match(text)
    return found[0] if found else ""


def word_end(text: str) -> str:
    return word_start(text[:-33:-1])[::-1]


def by_whole_words(template: Template) -> Template:
    """Gaps of a few characters within one word become one gap, so that one token can fill them all."""
    literals, words = [template.literals[0]], list[list[Gap]]()
    inner: list[list[str]] = []
    for gap, literal in zip(template.gaps, template.literals[1:], strict=True):
        if words and _is_short(words[-1][-1]) and _is_short(gap) and word_start(literals[-1]) == literals[-1]:
            words[-1].append(gap)
            inner[-1].append(literals.pop())
        else:
            words.append([gap])
            inner.append([])
        literals.append(literal)
    return Template(template.source, tuple(literals), tuple(map(_joined, words, inner)))


def split_fills(template: Template, fills: Sequence[str]) -> list[str]:
    """From the fills of `by_whole_words`, those of the gaps as they were written."""
    parts: list[str] = []
    for gap, fill in zip(template.gaps, fills, strict=True):
        found = gap.pattern.fullmatch(fill) if gap.pattern and gap.inner else None
        parts += found.groups() if found else [fill]
    return parts


def _is_short(gap: Gap) -> bool:
    return gap.pattern is not None and gap.max_characters is not None and not gap.options


def _joined(gaps: list[Gap], inner: list[str]) -> Gap:
    if not inner:
        return gaps[0]
    groups = (f"({gap.pattern.pattern})" for gap in gaps if gap.pattern)
    pattern = "".join(group + regex.escape(known) for group, known in zip(groups, [*inner, ""], strict=True))
    length = sum(gap.max_characters or 0 for gap in gaps) + sum(map(len, inner))
    return Gap(
        regex.compile(pattern), (), TOKENS_PER_CHARACTER * length, max_characters=length, inner=tuple(inner)
    )


@lru_cache(maxsize=256)
def within(gap: Gap, head: str, tail: str) -> Gap:
    """The gap together with known letters on either side."""
    if gap.pattern is None or not (head or tail):
        return gap
    return replace(
        gap, pattern=regex.compile(f"{regex.escape(head)}(?:{gap.pattern.pattern}){regex.escape(tail)}")
    )
