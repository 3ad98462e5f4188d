"""What a run prints, and whether two runs print the same."""

import contextlib
import io
import itertools
import math
import re
from collections.abc import Iterator

from jitlab.core.trials.trial import silence

NUMBER = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?)")


@contextlib.contextmanager
def printing() -> Iterator[io.StringIO]:
    with silence(), contextlib.redirect_stdout(io.StringIO()) as printed:
        yield printed


def unlike_lines(first: str, second: str) -> Iterator[tuple[int, str, str]]:
    """The lines that differ by more than rounding and the names of autograd nodes."""
    texts = (re.sub(r"grad_fn=<\w+>", "grad_fn", each).splitlines() for each in (first, second))
    for number, lines in enumerate(itertools.zip_longest(*texts, fillvalue="")):
        left, right = (NUMBER.split(line.replace(" ", "")) for line in lines)
        if left[::2] != right[::2] or not all(map(_is_near, left[1::2], right[1::2])):
            yield number, lines[0], lines[1]


def _is_near(left: str, right: str) -> bool:
    decimals = max(len(each.partition(".")[2]) for each in (left, right))
    last_digit = 0 if "e" in left or not decimals else 1.5 * 10**-decimals
    return math.isclose(float(left), float(right), rel_tol=2e-4, abs_tol=max(last_digit, 1e-6))
