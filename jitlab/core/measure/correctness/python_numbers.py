"""Numbers that have left their tensor, by `item()`, `tolist()` or a format string."""

import re
from typing import Any

import torch

_DECIMAL = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?|-?\d+e[-+]?\d+)")
_PADDING = re.compile(r"^(?: |\\n)+|(?: |\\n)+$")
"""In the `repr` of a string. A printed array has more or less of it as its digits change."""
_FEWEST_LISTED = 8


def listed(value: Any) -> torch.Tensor | None:
    """`value` as a tensor, if it is a long list of floats, or of equally long lists of them."""
    level, shape = [value], list[int]()
    while all(type(each) is list for each in level) and len(lengths := {*map(len, level)}) == 1:
        if len(shape) == 8:  # It may contain itself.
            return None
        level, shape = [item for each in level for item in each], [*shape, *lengths]
    if len(level) < _FEWEST_LISTED or any(type(each) is not float for each in level):
        return None
    return torch.tensor(level, dtype=torch.float64, device="cpu").view(shape)


def written_in(text: Any, like: str) -> torch.Tensor | None:
    """The decimal numbers in `text`, if it differs from `like` in nothing else but padding."""
    if not isinstance(text, str):
        return None
    parts, others = _DECIMAL.split(text), _DECIMAL.split(like)
    ours, theirs = ([_PADDING.sub("", each) for each in side[::2]] for side in (parts, others))
    if not parts[1:] or ours != theirs:
        return None
    return torch.tensor([*map(float, parts[1::2])], dtype=torch.float64, device="cpu")


def as_computed(eager: torch.Tensor, compiled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both in float32, if that holds them exactly: Python's floats do not say what they came from.

    Whole numbers may be counts, which any dtype holds, so they stay as they are.
    """
    both = torch.cat([eager.reshape(-1), compiled.reshape(-1)]).nan_to_num(0, 0, 0)
    if both.dtype == torch.float64 and both.equal(both.float().double()) and both.frac().any():
        return eager.float(), compiled.float()
    return eager, compiled
