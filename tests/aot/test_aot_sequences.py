"""No sequence of calls gets a result that eager would not give."""

import random

import pytest
import torch

from jitlab.aot import aot_function, nop, num_of_recompilations


def mean_by_hand(x, y, p):
    return (x + y).sum() / x.numel() * p


def branches(x, y, p):
    return (x.sin() if x.shape[-1] % 2 else x.cos()) * y + p


def flattens(x, y, p):
    return torch.cat([x.reshape(-1), y.reshape(-1) * p]), x.is_contiguous()


def slices(x, y, p):
    return x[..., :3] * p, y[..., 1:], x.shape[0] + y.shape[-1]


def loops(x, y, p):
    return sum((row.sum() * index * p for index, row in enumerate(x)), y.sum())


def mutates(x, y, p):
    if not x.requires_grad and 0 not in x.stride():
        x.mul_(2)
    return x * y - p


def tensor(choose, shape, dtype, pool):
    layout = choose(["dense", "dense", "dense", "transposed", "stepped", "expanded", "pooled"])
    if layout == "transposed":
        return torch.randn(shape[::-1], dtype=dtype).permute(*range(len(shape))[::-1])
    if layout == "stepped":
        return torch.randn(*shape[:-1], shape[-1] * 2, dtype=dtype)[..., ::2]
    if layout == "expanded":
        return torch.randn(shape[-1], dtype=dtype).expand(shape).detach()
    if layout == "pooled":
        return pool[choose([0, 1, 5]) :][: torch.Size(shape).numel()].view(shape).detach()
    return torch.randn(shape, dtype=dtype)


def call_sequence(seed, length):
    """Each call changes one thing about the last, which is when a wrong hit is likeliest."""
    choose = random.Random(seed).choice
    options = {
        "rows": [1, 2, 3, 4, 7], "columns": [1, 2, 3, 4, 5], "p": [2, 2.0, -1, 0.5],
        "dtype": [torch.float32, torch.float64], "y": ["same", "row", "column", "x"],
        "x_grad": [True, False], "y_grad": [True, False], "layouts": range(50),
        "grad_mode": [True, True, False],
    }  # fmt: skip
    now = {name: choose(values) for name, values in options.items()}
    for _ in range(length):
        name = choose([*options, "rows", "columns", "rows", "columns"])
        now[name] = choose(options[name])
        shape, pool = (now["rows"], now["columns"]), torch.randn(64, dtype=now["dtype"])
        layout = random.Random(now["layouts"]).choice
        x = y = tensor(layout, shape, now["dtype"], pool).requires_grad_(now["x_grad"])
        if now["y"] != "x":
            y_shape = {"same": shape, "row": shape[1:], "column": (shape[0], 1)}[now["y"]]
            y = tensor(layout, y_shape, now["dtype"], pool).requires_grad_(now["y_grad"])
        yield now["grad_mode"], (x, y, now["p"])


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
@pytest.mark.parametrize("hasher", ["StaticShapeHasher", "DynamicShapeHasher"])
@pytest.mark.parametrize("function", [mean_by_hand, branches, flattens, slices, loops, mutates])
def test_random_call_sequences(agrees, function, hasher, seed):
    compiled = aot_function(function, nop, hasher_type=hasher, static_argnums=2)
    calls = list(call_sequence(f"{function.__name__} {seed}", 25))
    counts = []
    for _ in range(2):
        for grad_mode, args in calls:
            with torch.set_grad_enabled(grad_mode):
                agrees(compiled, function, *args)
        counts.append(num_of_recompilations())
    assert counts[0] == counts[1] <= len(calls)
