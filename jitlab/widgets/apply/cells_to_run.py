"""The cells that must run for edited code to take effect, and what that resets."""

import ast
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from IPython.core.getipython import get_ipython
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from jitlab.core.report.base import original_file
from jitlab.core.source import cells
from jitlab.core.source.edits import Text
from jitlab.core.targets.target import find

_FOLLOWED = (type, nn.Module, Optimizer, LRScheduler, torch.Tensor)


def cells_to_run(edited: list[Text], outdated: list[Text]) -> str:
    """Name the `edited` cells, and those that make an object with code of an `outdated` one."""
    shell: Any = get_ipython()
    values = {name: v for name, v in shell.user_ns.items() if issubclass(type(v), _FOLLOWED)}
    history = [Text.read(file) for file in cells.cell_files() if file == original_file(file)]
    history.sort(key=lambda text: text.cell.number if text.cell else 0)
    # Of several runs of one cell, the last has the number that the notebook shows.
    latest = {text.cell.id: text.cell.number for text in history if text.cell and text.cell.id}
    numbers = {t.file: latest.get(t.cell.id or "", t.cell.number) for t in history if t.cell}
    makers = {n: numbers[t.file] for t in history if t.cell for n in made_by(t) if n in values}
    parts = {name: list(_parts(values[name])) for name in makers}
    files = {text.file for text in outdated}

    run = None
    wanted = {numbers[text.file] for text in edited}
    while wanted != run:
        run = set(wanted)
        remade = [name for name in makers if makers[name] in run]
        gone = {id(each) for name in remade for each in _own(values[name])}
        for name in makers:
            if any(id(part) in gone or _has_code_of(part, files) for part in parts[name]):
                wanted |= {makers[name], numbers.get(_compiled_in(values[name]), makers[name])}
    if not wanted:
        return ""
    first_runs = dict.fromkeys(numbers.values())
    order = ", then ".join(f"In[{number}]" for number in first_runs if number in wanted)
    lost = ", ".join(f"`{name}`" for name in remade if _is_trained(values[name]))
    return f"Run {order}. " + (f"That resets {lost}." if lost else "That resets no model.")


def made_by(text: Text) -> Iterator[str]:
    """The names that the cell gives a new object. `net = net.eval()` makes none."""
    with contextlib.suppress(SyntaxError):  # Such a cell has made nothing.
        for spot in (each for each in text.spots() if each.scope is text.tree and not each.owner):
            if isinstance(spot.node, ast.ClassDef):
                yield spot.node.name
            elif isinstance(spot.node, ast.Assign | ast.AnnAssign):
                names = [each for each in ast.walk(spot.node) if isinstance(each, ast.Name)]
                read = {each.id for each in names if isinstance(each.ctx, ast.Load)}
                yield from (each.id for each in names if each.id not in read)


def _parts(value: Any) -> Iterator[object]:
    """The objects and classes that `value` is built on."""
    yield value
    if isinstance(value, type):
        yield from value.__mro__
    elif isinstance(value, nn.Module):
        for module in value.modules():
            yield from (module, *type(module).__mro__)
    elif isinstance(value, Optimizer):
        yield from (each for group in value.param_groups for each in group["params"])
    elif isinstance(value, LRScheduler):
        yield value.optimizer


def _own(value: Any) -> list[object]:
    """The objects that give way to new ones when `value` is made again."""
    return [value, *value.parameters()] if isinstance(value, nn.Module) else [value]


def _has_code_of(part: object, files: set[str]) -> bool:
    methods = filter(inspect.isfunction, vars(part).values() if isinstance(part, type) else ())
    return any(original_file(inspect.unwrap(m).__code__.co_filename) in files for m in methods)


def _compiled_in(value: Any) -> str:
    info = target.journal.target if (target := find(value)) else None
    return info.location.file if info and info.location else ""


def _is_trained(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return any(True for _ in (*value.parameters(), *value.buffers()))
    if isinstance(value, torch.Tensor):
        return value.requires_grad and value.is_leaf
    return not isinstance(value, type)
