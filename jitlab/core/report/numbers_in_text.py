"""Finds the numbers in prose and in listings, and hides some of them."""

import re
from collections.abc import Callable, Iterable

HIDDEN = "…"

_PLACE = r"# File: [^\n]*|\bline \d+|\.\w+:\d+(?::\d+)?|\bIn\[\d+\]"
_COUNT = r"\bin [\d,]+ of [\d,]+ elements|\bat \[[\d, ]+\] it\b"
_SHAPE = r"\b(?:b?float|u?int|complex|bool)\w*\[[\d, ]+\] tensor"
_FIGURE = r"\b\d[\d.,]*[ \xa0](?:[mµn]?s|[kMG]?B)\b|\b\d+(?:\.\d+){2,}"
_NUMBER = r"(?<![\w.])((?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?)"
_END = r"(?=(?:[fFj]|[uU]?[lL]*)(?!\w|\.\d))"
_TOKEN = re.compile("|".join([_PLACE, _COUNT, _SHAPE, _FIGURE, _NUMBER + _END]))
"""Only its last form is a number. The others match first, so that their digits are left alone."""
_CANDIDATE = re.compile(f"(?={_NUMBER}{_END})")
"""It finds all that `_TOKEN` could call a number, several times as fast."""
_SIGN = re.compile(rf"(?<![\w)\]{HIDDEN}])-(?={HIDDEN})")


def numbers_in(texts: Iterable[str]) -> set[float]:
    """The magnitudes of the numbers, apart from line numbers, indices, times and versions."""
    return {float(found) for text in texts for found in _TOKEN.findall(text) if found}


def hide(text: str, is_hidden: Callable[[float], bool]) -> str:
    def shown(found: re.Match[str]) -> str:
        return HIDDEN if found[1] and is_hidden(float(found[1])) else found[0]

    if not any(map(is_hidden, map(float, set(_CANDIDATE.findall(text))))):
        return text
    if "\n" in text:  # Few of a listing's lines have anything to hide.
        return "\n".join(hide(line, is_hidden) for line in text.split("\n"))
    return _SIGN.sub("", _TOKEN.sub(shown, text))


def two_digits(number: float) -> float:
    return float(f"{number:.2g}")


def is_short(number: float) -> bool:
    """Whether it is below 100 and has at most two digits, like 3, 0.5 and 1e-05."""
    return number < 100 and two_digits(number) == number
