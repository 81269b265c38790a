"""Splits text into the tokens that are indexed, and finds a query's terms in text.

A token is a word, or two words that no space separates, such as the parts of a path. In a script that is written
without spaces, each character counts as a word. The index gets only checksums of tokens, so a query never reaches its
syntax, and it holds no word of anyone's. What it finds is then checked against the text.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import pairwise
from zlib import crc32

_UNSPACED = (
    "\u0e00-\u0eff\u0f40-\u0fbc\u1000-\u109f\u1780-\u17d3"  # Thai, Lao, Tibetan, Burmese and Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u312f\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Chinese and Japanese
    "\uac00-\ud7a3"  # Korean, whose words carry their particles
    "\u2600-\u27bf\U0001f300-\U0001faff"  # Emoji
)
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # Their vowel signs are no letters to `re`.
_LETTER = re.compile(f"[^\\W_{_UNSPACED}]|[{_INDIC}]")
_WORD = re.compile(f"(?:[^\\W_{_UNSPACED}]++|[{_INDIC}])++|[{_UNSPACED}]")
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u0652\ufe0f]")
_GRAM = 3
_MOST_TOKENS = 24
"""How many of a query's tokens the index is asked for. More would not narrow the search."""


def fold(text: str) -> str:
    """Remove differences of case, accents and character width."""
    if text.isascii():
        return text.lower()
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", plain).replace("\u2019", "'")


def text_tokens(text: str) -> Iterator[str]:
    for run in set(fold(text).split()):
        if run.isascii() and run.isalnum():
            yield run
        else:
            yield from (words := _WORD.findall(run))
            yield from map(" ".join, pairwise(words))


def name_tokens(name: str) -> Iterator[str]:
    """Yield what finds any part of a name."""
    folded = fold(name)
    return (gram for size in range(1, _GRAM + 1) for gram in _grams(folded, size))


def label_tokens(digests: Iterable[bytes]) -> list[str]:
    return [f"={digest.hex()}" for digest in digests]


def checksums(tokens: Iterable[str]) -> str:
    return " ".join(map(hex, map(crc32, map(str.encode, tokens))))


def _grams(folded: str, size: int) -> list[str]:
    return ["~" + folded[start : start + size] for start in range(len(folded) - size + 1)]


class Query:
    """What a user typed. It matches a name that has it as a part, and a conversation that has all of its terms."""

    def __init__(self, text: str) -> None:
        self._whole = fold(text.encode(errors="replace").decode())
        self.terms: list[str] = []
        for run in dict.fromkeys(self._whole.split()):
            if words := list(_WORD.finditer(run)):
                self.terms.append(run[words[0].start() : words[-1].end()])

    def expression(self, label_digests: Iterable[bytes]) -> str:
        """Return the FTS5 query for the conversations with these labels that may match."""
        in_names = _grams(self._whole, min(len(self._whole), _GRAM))
        in_text = [each for term in self.terms for each in list(map(" ".join, pairwise(_WORD.findall(term)))) or [term]]
        longest = (sorted(dict.fromkeys(each), key=len)[-_MOST_TOKENS:] for each in (in_names, in_text) if each)
        either = " OR ".join(f"({checksums(tokens)})" for tokens in longest)
        return " AND ".join([f"({either})", *checksums(label_tokens(label_digests)).split()])

    def is_part_of(self, names: Iterable[str]) -> bool:
        return bool(self._whole) and any(self._whole in fold(name) for name in names)

    def find(self, text: str) -> dict[str, int]:
        """Return where each term that the text has is, once the text is folded."""
        folded = fold(text)
        return {term: start for term in self.terms if (start := _find_whole(folded, term)) >= 0}


def _find_whole(text: str, term: str) -> int:
    """Return the first place where the term is no part of a longer word, or -1."""

    def is_inside_word(at: int) -> bool:
        return bool(at and _LETTER.match(text, at - 1) and _LETTER.match(text, at))

    start = text.find(term)
    while start >= 0 and (is_inside_word(start) or is_inside_word(start + len(term))):
        start = text.find(term, start + 1)
    return start


def unfolded(text: str, offset: int) -> int:
    """Return the place in a text that folding takes to this offset."""
    if text.isascii():
        return offset
    start, step = 0, 1024
    while start < len(text) and (length := len(fold(text[start : start + step]))) <= offset:
        start, offset = start + step, offset - length
    return start + bisect_left(range(step), offset + 1, key=lambda end: len(fold(text[start : start + end + 1])))
