"""The one answer to "what does this object hold", each part named as the user would write it."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from jitlab.core.trials.state import object_members
from jitlab.core.trials.state.pieces import own_attributes

Named = tuple[str, Any]


def children(name: str, value: Any) -> Iterator[Named]:
    """The items of a container, and the attributes of a record or a tensor."""
    yield from members(name, value)
    if isinstance(value, torch.Tensor):
        yield from object_members.entries(name, own_attributes(value), attributes=True)
    elif object_members.is_record(value):
        yield from object_members.entries(name, object_members.attributes(value), attributes=True)


def members(name: str, value: Any) -> Iterator[Named]:
    """The items of a container alone. One such as a model's output has them as attributes too."""
    if isinstance(value, object_members.MAPPINGS):
        yield from object_members.entries(name, value, attributes=False)
    elif isinstance(value, object_members.SEQUENCES):
        yield from object_members.items(name, value)


def descendants(
    roots: Iterable[Named], enters: Callable[[Any], bool] = lambda _: True
) -> Iterator[Named]:
    """`roots` and all that they hold, breadth first. It looks into what `enters` accepts, once."""
    waiting, seen = collections.deque(roots), dict[int, Any]()
    while waiting:
        yield (found := waiting.popleft())
        value = found[1]
        if type(value) not in object_members.ATOMS and id(value) not in seen and enters(value):
            seen[id(value)] = value
            waiting.extend(children(*found))
