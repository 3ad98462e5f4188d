"""Attention and its backward. Each is one kernel, between copies of what is not in float32 rows."""

from typing import Any

import torch

from jitlab.kernels.ir.expr import Expr, apply
from jitlab.kernels.ir.index import Axis, Index
from jitlab.kernels.ir.program import Attention, Contest, Store
from jitlab.kernels.ir.sizes import Size, exact_quotient
from jitlab.kernels.ir.symbols import Unsupported
from jitlab.kernels.ir.values import View
from jitlab.kernels.rules.builder import Builder, lowers, read
from jitlab.kernels.rules.products import require_a_win, require_products

_OF_KEYS = ("k", "v", "dk", "dv")
"""The tensors that have a row for each key. The others have one for each query."""


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(build: Builder, q: View, k: View, v: View, *settings: Any) -> tuple[View, ...]:
    return _attend(build, {"q": q, "k": k, "v": v}, ("out", "log_sum"), *settings)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(build: Builder, *arguments: Any) -> tuple[View, ...]:
    given = dict(zip(("grad", "q", "k", "v", "out", "log_sum"), arguments, strict=False))
    return _attend(build, given, ("dq", "dk", "dv"), *arguments[len(given) :])


def _attend(
    build: Builder,
    given: dict[str, View],
    made: tuple[str, ...],
    dropout: float,
    causal: bool,
    mask: View | None,
    scale: Any,
) -> tuple[View, ...]:
    given |= {"mask": mask} if mask else {}
    require_products(build, *given.values())
    (batch, heads, queries, width), (_, groups, keys, _) = given["q"].shape, given["k"].shape
    if queries != 1:
        contest = Contest("attention", given["q"].buffer.dtype)
        require_a_win(build, contest, batch, heads, queries, keys, width)
    if dropout or (shared := exact_quotient(heads, groups)) is None:
        raise Unsupported("it has dropout, or its heads' groups are not known until it runs")
    if mask and mask.shape[-1] != keys:
        given["mask"] = mask._replace(
            shape=(*mask.shape[:-1], keys), strides=(*mask.strides[:-1], 0)
        )
    operands = {name: _in_rows(build, _as_matrices(name, x)) for name, x in given.items()}

    # With one query, the heads that share their keys take the place of the queries in the lanes.
    swaps = queries == 1 and not causal
    results = {
        name: _as_matrices(name, r.whole) for name, r in zip(made, build.results, strict=True)
    }
    for name, result in results.items():
        shape = (batch, groups if swaps and name in _OF_KEYS else heads, *result.shape[2:])
        fits = shape == result.shape and _is_in_rows(result)
        operands[name] = result if fits else build.temporary(shape, torch.float32).whole
    split = {name: _grouped(x, groups, shared, swaps) for name, x in operands.items()}
    sizes = (batch, groups, *((1, shared) if swaps else (shared, queries)), keys, width)
    if scale is None:
        factor = apply("div", 1, apply("sqrt", read(width, (), torch.float32)))
    else:
        factor = read(scale, (), torch.float32)
    build.nests.append(_nest(build, split, made, sizes, factor, causal))

    for number, (name, result) in enumerate(results.items()):
        found = operands[name]
        if found.shape != result.shape:  # Each head has its own gradient of the keys it shares.
            summed = build.reduce("sum", split[name].shape, [2], split[name].at)
            found = summed.permuted([0, 1, 3, 4])
        if found is not result:
            build.result(found.at if name != "log_sum" else found.permuted(range(3)).at, number)
    return tuple(result.whole for result in build.results)


def _nest(
    build: Builder,
    operands: dict[str, View],
    made: tuple[str, ...],
    sizes: tuple[Size, ...],
    scale: Expr,
    causal: bool,
) -> Attention:
    axes = tuple(Axis(number, size) for number, size in enumerate(sizes))
    *head, query, key, width = map(Index.of, axes)
    places = {
        name: [*head, key if name in _OF_KEYS else query, key if name == "mask" else width]
        for name in operands
    }
    loads = (x.at(places[name]) for name, x in operands.items() if name not in made)
    value = Expr("attention", torch.float32, (scale, *loads))
    stores = (Store(operands[n].buffer, operands[n].address(places[n]), value) for n in made)
    return Attention(
        axes,
        (),
        tuple(stores),
        (build.node,),
        rereads=True,
        apart="attention works on blocks of its own",
        operands=operands,
        causal=causal,
    )


def _as_matrices(name: str, x: View) -> View:
    """`x` with four dimensions. A mask may lack the first ones, and the sums lack the last."""
    if name == "log_sum":
        return x._replace(shape=(*x.shape, 1), strides=(*x.strides, 1))
    missing = 4 - len(x.shape)
    return x._replace(shape=(1,) * missing + x.shape, strides=(0,) * missing + x.strides)


def _is_in_rows(x: View) -> bool:
    return x.buffer.dtype == torch.float32 and 1 in (x.shape[-1], x.strides[-1])


def _in_rows(build: Builder, x: View) -> View:
    if _is_in_rows(x):
        return x
    # What is only repeated down the other dimensions is copied once.
    distinct = [1 if step == 0 else size for size, step in zip(x.shape, x.strides, strict=True)]
    return build.copy(x._replace(shape=(*distinct[:-1], x.shape[-1])), range(4), torch.float32)


def _grouped(x: View, groups: Size, shared: Size, swaps: bool) -> View:
    """`x` with its heads in two dimensions: the keys' head, and which of those that share it."""
    batch, heads, rows, columns = zip(x.shape, x.strides, strict=True)
    within = (shared if heads[0] not in (1, groups) else 1, heads[1])
    group = (groups if heads[0] != 1 else 1, heads[1] * within[0])
    middle = (rows, within) if swaps and rows[0] == 1 else (within, rows)
    dims = [(size, 0 if size == 1 else step) for size, step in (batch, group, *middle, columns)]
    shape, strides = zip(*dims, strict=True)
    return View(x.buffer, shape, strides, x.offset)
