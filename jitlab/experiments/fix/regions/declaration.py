"""Works out from samples what `jitlab.repairs.contained` must be told of some lines."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jitlab.core.source.edits import indented
from jitlab.experiments.fix.regions.helper import Unfit
from jitlab.experiments.fix.regions.samples import Sample
from jitlab.repairs.containment import results_in

Columns = dict[str, list[Any]]
"""For each expression, its value in each sample."""


def decorator(parameters: Sequence[str], samples: Sequence[Sample]) -> str:
    writes = sorted(set[int]().union(*(each.writes for each in samples)))
    arguments = []
    if any(results_in(each.result) for each in samples):
        fake = _Fake(parameters, samples).code([each.result for each in samples])
        given = [*dict.fromkeys(each.kinds for each in samples)]
        arguments += [f"lambda {', '.join(parameters)}: {fake}", f"given={given}"]
    gradients = [
        sorted({position for each in samples for position, _ in each.sources[end]})
        for end in _ends(samples)
    ]
    arguments += [f"gradients={gradients}"] if any(gradients) else []
    arguments += [f"writes={writes}"] if writes else []
    arguments += [f"open_sizes={found}"] if (found := open_sizes(parameters, samples)) else []
    arguments += [f"frozen={frozen}"] if (frozen := sorted(_frozen(samples))) else []
    if any(each.ints != samples[0].ints for each in samples):
        raise Unfit("The lines do not always give the same kind of result.")
    arguments += [f"ints={ints}"] if (ints := sorted(samples[0].ints)) else []
    arguments += [f"tracked={tracked}"] if (tracked := sorted(samples[0].tracked)) else []
    listed = indented("".join(f"{each},\n" for each in arguments))
    return f"jitlab.repairs.contained({listed and chr(10) + listed})"


def open_sizes(parameters: Sequence[str], samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """The sizes that do not follow from the arguments', each as a result's number and a dim."""
    fake, results = _Fake(parameters, samples), (results_in(each.result) for each in samples)
    sizes = (fake.sizes(list(each)) for each in zip(*results, strict=True))
    return [(n, dim) for n, each in enumerate(sizes) for dim, size in enumerate(each) if not size]


def _ends(samples: Sequence[Sample]) -> list[int | tuple[int]]:
    writes = sorted(set[int]().union(*(each.writes for each in samples)))
    return [*range(len(results_in(samples[0].result))), *((n,) for n in writes)]


def unsteadiness(parameters: Sequence[str], samples: Sequence[Sample]) -> str:
    """Why the operator is not exact, if only some calls write a tensor or use it."""
    if any(each.has_lasting_leaf or each.tracked != samples[0].tracked for each in samples):
        return "A tensor that the lines make require grad does not require it after them."
    writes = [each.writes for each in samples]
    if sometimes := set.union(*writes) - set.intersection(*writes):
        return (
            f"`{parameters[min(sometimes)]}` is then written in every call, which raises for a "
            "tensor that autograd needs unchanged."
        )
    if unsteady := _sometimes_used(samples) - _frozen(samples):
        return (
            f"In a call in which the lines do not use all of `{parameters[min(unsteady)]}`, it "
            "gets a gradient of zeros, and not None. An optimizer then decays it, and the zeros "
            "can become NaN."
        )
    return ""


def _sometimes_used(samples: Sequence[Sample]) -> set[int]:
    """The arguments with a tensor that a gradient reaches in only some calls of one kind."""
    found: set[int] = set()
    for end, kinds in itertools.product(_ends(samples), {each.kinds for each in samples}):
        sources = [each.sources[end] for each in samples if each.kinds == kinds]
        found |= {position for position, _ in set.union(*sources) - set.intersection(*sources)}
    return found


def _frozen(samples: Sequence[Sample]) -> set[int]:
    """Those of them that the program does not train. A call that does is left to Python."""
    return _sometimes_used(samples).difference(*(each.trained for each in samples))


class _Fake:
    """Writes each size and dtype of a result in terms of the arguments, as all samples bear out."""

    def __init__(self, parameters: Sequence[str], samples: Sequence[Sample]) -> None:
        named = [dict(_named(zip(parameters, each.args, strict=True))) for each in samples]
        shared = {k: [each[k] for each in named] for k in named[0] if all(k in n for n in named)}
        self._tensors = {k: v for k, v in shared.items() if torch.is_tensor(v[0])}
        self._sizes: Columns = {
            f"{name}.shape[{dim}]": [each.shape[dim] for each in column]
            for name, column in self._tensors.items()
            for dim in range(min(each.dim() for each in column))
        } | {k: v for k, v in shared.items() if all(type(each) is int for each in v)}

    def code(self, results: list[Any]) -> str:
        first = results[0]
        if len({(type(each), len(each) if _is_sequence(each) else 0) for each in results}) > 1:
            raise Unfit("The lines do not always give the same kind of result.")
        if first is None:
            return "None"
        if not _is_sequence(first):
            return self._tensor(results)
        parts = ", ".join(self.code(list(each)) for each in zip(*results, strict=True))
        return f"[{parts}]" if isinstance(first, list) else f"({parts}{',' * (len(first) == 1)})"

    def _tensor(self, results: list[torch.Tensor]) -> str:
        def like(*views: Callable[[torch.Tensor], Any]) -> str | None:
            wanted = [view(each) for view in views for each in results]
            columns = self._tensors.items()
            return next((k for k, v in columns if [f(t) for f in views for t in v] == wanted), None)

        shape, dtype, device = (lambda t: t.shape), (lambda t: t.dtype), (lambda t: t.device)
        if same := like(shape, dtype, device):
            return f"torch.empty_like({same})"
        sizes = f"{same}.shape" if (same := like(shape)) else self._shape(results)
        if same := like(dtype, device):
            return f"{same}.new_empty({sizes})"
        if len(set(map(dtype, results))) > 1:
            raise Unfit("The dtype of the lines' result does not follow from the arguments.")
        place = f"{same}.device" if (same := like(device)) else repr(results[0].device.type)
        return f"torch.empty({sizes}, dtype={results[0].dtype}, device={place})"

    def _shape(self, results: list[torch.Tensor]) -> str:
        sizes = [each or "0" for each in self.sizes(results)]
        return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"

    def sizes(self, results: list[torch.Tensor]) -> list[str | None]:
        """The code of each size of one result, or None for one that only the data can give."""
        if len({each.dim() for each in results}) > 1:
            raise Unfit("The lines' result does not always have the same number of dimensions.")
        columns = zip(*(each.shape for each in results), strict=True)
        return [next(self._formulas([*each]), None) for each in columns]

    def _formulas(self, wanted: list[int]) -> Iterator[str]:
        if set(wanted) == {1}:
            yield "1"
        yield from (name for name, sizes in self._sizes.items() if sizes == wanted)
        if len(set(wanted)) == 1:
            yield str(wanted[0])
        for name, sizes in self._sizes.items():
            more, times = wanted[0] - sizes[0], wanted[0] // max(sizes[0], 1)
            if [each + more for each in sizes] == wanted:
                yield f"{name} {'+' if more > 0 else '-'} {abs(more)}"
            if [each * times for each in sizes] == wanted:
                yield f"{name} * {times}"
        for (a, first), (b, second) in itertools.combinations(self._sizes.items(), 2):
            for sign, join in (("*", int.__mul__), ("+", int.__add__)):
                if [*map(join, first, second)] == wanted:
                    yield f"{a} {sign} {b}"


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _named(pairs: Any) -> Iterator[tuple[str, Any]]:
    for name, value in pairs:
        if isinstance(value, dict) or _is_sequence(value):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _named((f"{name}[{key!r}]", each) for key, each in items)
        else:
            yield name, value
