"""`contained`: lines that must stay eager, as one operator within a graph.

The operator runs the lines under autograd and keeps their history, so they run once, and backward
sees the very random numbers and branches that forward did.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitlab.core.errors import JitlabError
from jitlab.core.torch_api import dynamo, tensor_internals
from jitlab.repairs.operands import (
    Assembler,
    Outline,
    can_pass,
    described,
    has_rnn,
    is_trained,
    taken_apart,
)

Lines = Callable[..., Any]


class _Site(NamedTuple):
    """All that is constant in one traced call."""

    lines: str
    arguments: Outline
    written: tuple[int, ...]
    """The tensors that the lines change in place. Their new values follow the results."""
    open_sizes: tuple[tuple[int, int], ...]
    has_grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]


_lines: weakref.WeakValueDictionary[str, Lines] = weakref.WeakValueDictionary()
_sites: dict[str, _Site] = {}
_histories: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
"""The results and the leaves of each run that may still get a backward."""
_line_numbers, _run_numbers = itertools.count(1), itertools.count(1)
_ANCHOR = torch.tensor(-0.0, device="cpu", requires_grad=True)
"""Adding it changes no value, and makes the sum require grad."""


def contained(
    fake: Lines = lambda *args: None,
    given: Sequence[str] = (),
    gradients: Sequence[Sequence[int]] = (),
    writes: Sequence[int] = (),
    open_sizes: Sequence[tuple[int, int]] = (),
    frozen: Sequence[int] = (),
    ints: Sequence[int] = (),
    tracked: Sequence[int] = (),
) -> Callable[[Lines], Lines]:
    """Make a function one operator of the graphs that call it. In eager it is a plain call.

    `fake` takes the same arguments, and returns empty tensors in the form of the result. It holds
    for the kinds of arguments in `given`; for any other, the function is traced as plain Python.
    `writes` has the positions of the arguments that it changes in place. For each tensor of the
    result, and then each of those, `gradients` has the positions of the arguments that it is
    differentiable in. `open_sizes` has each size that depends on data, as the number of a tensor
    of the result and a dimension; `fake` may give any number for those. `frozen` has the positions
    of the arguments whose gradient the operator could not give exactly: while one of them needs a
    gradient, the function is traced as plain Python too. `ints` has the numbers of the results that
    are Python ints, and `tracked` of those that require grad whatever the arguments do, as the
    result of a layer that the function makes.
    """

    def decorate(lines: Lines) -> Lines:
        _lines[name := f"{lines.__name__} {next(_line_numbers)}"] = lines
        untraced = torch.compiler.disable(lines)
        # An RNN needs `allow_rnn` to be handed on, and must still not be traced.
        plain = torch.compiler.disable(lambda args: untraced if has_rnn(args) else lines)

        def call(*args: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                return plain(args)(*args)
            needs_more = torch.is_grad_enabled() and is_trained([args[n] for n in frozen])
            if needs_more or not can_pass(args) or (given and described(args) not in given):
                return untraced(*args) if has_rnn(args) else lines(*args)
            form = fake(*args)
            found = _traced(name, args, results_in(form), gradients, writes, open_sizes)
            found = [each + _ANCHOR if n in tracked else each for n, each in enumerate(found)]
            return _filled(
                form, [each.item() if n in ints else each for n, each in enumerate(found)]
            )

        # As a frame of its own, it would share one recompile limit with all other such functions.
        dynamo.never_trace(call.__code__)
        return functools.update_wrapper(call, lines)

    return decorate


def _traced(
    name: str,
    args: tuple[Any, ...],
    forms: list[Tensor],
    gradients: Sequence[Sequence[int]],
    writes: Sequence[int],
    open_sizes: Sequence[tuple[int, int]],
) -> list[Tensor]:
    tensors: list[Tensor] = []
    sizes: list[int] = []
    owners: list[int] = []
    outlines = []
    for position, each in enumerate(args):
        outlines.append(taken_apart(each, tensors, sizes))
        owners += [position] * (len(tensors) - len(owners))
    written = tuple([n for n, owner in enumerate(owners) if owner in writes])
    likes = [*forms, *[torch.empty_like(tensors[n]) for n in written]]
    # A tensor that gets no gradient from the lines must not get zeros from the operator.
    trained = [
        [n for n, owner in enumerate(owners) if owner in each and tensors[n].requires_grad]
        for each in [*gradients, *[()] * (len(likes) - len(gradients))]
    ]
    sent = [t if any(n in each for each in trained) else t.detach() for n, t in enumerate(tensors)]
    devices = [each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
    autocast = tuple([(each, torch.get_autocast_dtype(each)) for each in devices])
    arguments, has_grad = ("tuple", *outlines), torch.is_grad_enabled()
    site = _enrol(name, arguments, written, tuple(open_sizes), has_grad, autocast)
    found = torch.ops.jitlab.contained(site, sent, sizes, likes)
    found = [found[n] if each else found[n].detach() for n, each in enumerate(trained)]
    for n in reversed(written):
        tensors[n].copy_(found.pop())
    return found


def results_in(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return [part for each in value for part in results_in(each)]
    return [] if value is None else [value]


def _filled(form: Any, results: list[Any]) -> Any:
    if isinstance(form, (tuple, list)):
        return type(form)([_filled(each, results) for each in form])
    return None if form is None else results.pop(0)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _enrol(*fields: Any) -> str:
    site = _Site(*fields)
    key = next((k for k, each in _sites.items() if each == site), f"{site.lines}.{len(_sites)}")
    _sites[key] = site
    return key


@torch.library.custom_op("jitlab::contained", mutates_args=())
def _forward(
    key: str, tensors: list[Tensor], sizes: list[int], likes: list[Tensor]
) -> list[Tensor]:
    """Gives the results, and last a tensor that keeps their history for as long as it lives."""
    site, parts = _sites[key], Assembler(tensors, sizes)
    lines = _lines[site.lines]
    with _modes(site):
        args = parts.value(site.arguments)
        versions = [*map(tensor_internals.version, parts.tensors)]
        results = results_in(run_lines(lines, args, parts.modules, parts.parameters))
    results = [torch.as_tensor(each, dtype=_dtype(each)) for each in results]
    results += [parts.tensors[n] for n in site.written]
    now = enumerate(map(tensor_internals.version, parts.tensors))
    if any(version != versions[n] and n not in site.written for n, version in now):
        raise JitlabError(f"`{lines.__name__}` has changed an argument that is not in `writes`.")
    likes = _opened(likes, site, lambda number, dim: results[number].shape[dim])
    forms = [[(each.shape, each.dtype, each.device) for each in side] for side in (results, likes)]
    if forms[0] != forms[1]:
        raise JitlabError(f"`{lines.__name__}` gives {forms[0]}, and its fake says {forms[1]}.")
    keeper = torch.tensor(number := next(_run_numbers), device="cpu")
    if any(each.requires_grad for each in results):
        _histories[number] = results, parts.leaves
        weakref.finalize(keeper.untyped_storage(), _histories.pop, number)
    copies = (_like(like).copy_(each.detach()) for like, each in zip(likes, results, strict=True))
    return [*copies, keeper]


def _dtype(result: Any) -> torch.dtype | None:
    return torch.float64 if isinstance(result, float) else None


def _opened(likes: list[Tensor], site: _Site, size_of: Callable[[int, int], Any]) -> list[Tensor]:
    """`likes`, with the sizes that depend on data filled in."""
    opened = list(likes)
    for number, dim in site.open_sizes:
        shape = list(opened[number].shape)
        shape[dim] = size_of(number, dim)
        opened[number] = opened[number].new_empty(shape)
    return opened


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _modes(site: _Site) -> Iterator[None]:
    """A graph runs its operators with no autocast and below autograd, unlike the traced code."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(tensor_internals.above_autograd())
        stack.enter_context(torch.set_grad_enabled(site.has_grad))
        for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
            dtype = dict(site.autocast).get(device)
            stack.enter_context(torch.autocast(device, dtype, dtype is not None, False))
        yield


def run_lines(
    lines: Lines, args: Sequence[Any], modules: torch.nn.Module, parameters: Mapping[str, Tensor]
) -> Any:
    if not parameters:
        return lines(*args)
    modules.forward = lambda: lines(*args)
    with contextlib.ExitStack() as undo:
        # An RNN keeps a list of its weights, in which it would go on holding the stand-ins.
        for rnn in (each for each in modules.modules() if isinstance(each, torch.nn.RNNBase)):
            undo.callback(vars(rnn).update, dict(vars(rnn)))
        return torch.func.functional_call(modules, dict(parameters), (), tie_weights=False)


@_forward.register_fake
def _(key: str, tensors: list[Tensor], sizes: list[int], likes: list[Tensor]) -> list[Tensor]:
    likes = _opened(likes, _sites[key], lambda *_: torch.library.get_ctx().new_dynamic_size())
    return [*map(_like, likes), torch.empty((), dtype=torch.int64, device="cpu")]


@torch.library.custom_op("jitlab::contained_backward", mutates_args=())
def _backward(
    keeper: Tensor, sent: list[Tensor], wanted: list[int], likes: list[Tensor]
) -> list[Tensor]:
    """Gives the gradient of each `wanted` tensor. An operator can give zeros, but not None."""
    results, leaves = _histories.get(int(keeper), ([], []))
    pairs = [(a, b) for a, b in zip(results, sent, strict=False) if a.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(wanted)
    if pairs:
        roots, cotangents = zip(*pairs, strict=True)
        with tensor_internals.above_autograd():
            inputs = [leaves[n] for n in wanted]
            found = torch.autograd.grad(roots, inputs, cotangents, True, allow_unused=True)
    return [
        _like(like).zero_() if each is None else _like(like).copy_(each)
        for like, each in zip(likes, found, strict=True)
    ]


@_backward.register_fake
def _(keeper: Tensor, sent: list[Tensor], wanted: list[int], likes: list[Tensor]) -> list[Tensor]:
    return [*map(_like, likes)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(output[-1])
    ctx.forms = [(each.shape, each.dtype, each.device) for each in inputs[1]]
    ctx.others = [None if inputs[2] else [], [None] * len(inputs[3])]


def _differentiate(ctx: Any, sent: list[Tensor]) -> tuple[Any, ...]:
    wanted = [n for n, is_wanted in enumerate(ctx.needs_input_grad[1]) if is_wanted]
    likes = [torch.empty(s, dtype=t, device=d) for s, t, d in (ctx.forms[n] for n in wanted)]
    gradients = _backward(*ctx.saved_tensors, sent[:-1], wanted, likes)
    found = dict(zip(wanted, gradients, strict=True))
    return None, [found.get(n) for n in range(len(ctx.forms))], *ctx.others


_forward.register_autograd(_differentiate, setup_context=_keep)
_forward.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]
