"""Work that is done once for all the nests of one form, such as those of a repeated block.

A nest's form is all of it but its names, which are its values, its ATen nodes and its note.
"""

import copy
from collections.abc import Callable, Hashable, Set
from dataclasses import fields
from typing import Any, TypeVar, cast

from torch import fx

from jitlab.kernels.ir.expr import Expr, walk
from jitlab.kernels.ir.index import Axis, Index
from jitlab.kernels.ir.program import Nest
from jitlab.kernels.ir.sizes import Polynomial
from jitlab.kernels.ir.values import Value

_Work = TypeVar("_Work", bound=Callable[..., Any])
_NAMELESS = (Axis, Polynomial, int, float, type(None))


def once_per_form(work: _Work) -> _Work:
    """`work`, whose result for nests of the same forms is a renamed copy of the first.

    Its arguments are nests, sets of values and hashable settings. It must not read any name.
    """
    forms, done = _Forms(), dict[Hashable, tuple[list[Any], Any]]()

    def once(*arguments: Any) -> Any:
        nests = [each for each in arguments if isinstance(each, Nest)]
        names = [name for nest in nests for name in (nest, *forms.of(nest)[1])]
        places: dict[Any, int] = {}
        key: list[Hashable] = [places.setdefault(name, len(places)) for name in names]
        for each in arguments:
            if isinstance(each, Set):
                key.append(tuple(name in each for name in names))
            else:
                key.append(forms.of(each)[0] if isinstance(each, Nest) else each)
        if (first := done.get(tuple(key))) is None:
            done[tuple(key)] = names, (result := work(*arguments))
            return result
        old_names, result = first
        return _renamed(result, dict(zip(old_names, names, strict=True)))

    return cast(_Work, once)


class _Forms:
    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._stand_ins: dict[Hashable, Value] = {}
        self._known: dict[Nest, tuple[int, list[Any]]] = {}

    def of(self, nest: Nest) -> tuple[int, list[Any]]:
        """A number for the nest's form, and its names."""
        if nest not in self._known:
            values = enumerate(dict.fromkeys([*nest.reads, *nest.writes]))
            new: dict[Any, Any] = {value: self._stand_in(place, value) for place, value in values}
            new |= dict.fromkeys(filter(None, [*nest.nodes, nest.note]), 0)
            names = list(new)
            form = type(nest), *(_renamed(getattr(nest, f.name), new) for f in fields(nest))
            self._known[nest] = self._numbers.setdefault(form, len(self._numbers)), names
        return self._known[nest]

    def _stand_in(self, place: int, value: Value) -> Value:
        """One value for all those that have this layout, and this place in their nests."""
        layout = (part for name, part in vars(value).items() if name not in ("name", "aliases"))
        key = place, type(value), *layout
        if key not in self._stand_ins:
            self._stand_ins[key] = copy.copy(value)
        return self._stand_ins[key]


def _renamed(item: Any, new: dict[Any, Any]) -> Any:
    """`item` with each name that `new` lists replaced. `new` gains what is built on the way."""
    if isinstance(item, _NAMELESS):
        return item
    if isinstance(item, Index):
        if not item.lookups:
            return item
        return Index(((_renamed(a, new), s) for a, s in item.strides.items()), item.offset)
    if isinstance(item, Expr):
        for old in walk([item], new):
            detail = _renamed(old.detail, new) if isinstance(old.detail, Value) else old.detail
            args = tuple(new[arg] for arg in old.args)
            new[old] = Expr(old.op, old.dtype, args, detail, _renamed(old.index, new))
        return new[item]
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))([_renamed(each, new) for each in item])
    if isinstance(item, Value | fx.Node | str) or (isinstance(item, Nest) and item in new):
        return new.get(item, item)
    return type(item)(**{f.name: _renamed(getattr(item, f.name), new) for f in fields(item)})
