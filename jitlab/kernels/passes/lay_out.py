"""The pass that chooses, across the whole graph, which images are stored channels last.

A depthwise convolution wants its channels in the vector, and so does one with frozen weights,
which then lie in panels. A product reads and writes either layout, and a pointwise op follows its
neighbours. So the layout spreads from each such convolution, and stops at what must stay as it was
traced.
"""

from dataclasses import replace

import torch
from torch import fx

from jitlab.kernels import internals
from jitlab.kernels.ir.program import LoopProgram
from jitlab.kernels.rules import RULES
from jitlab.kernels.rules.convolutions import FEWEST_CHANNELS, reads_channels_last


def lay_out(program: LoopProgram) -> LoopProgram:
    if program.options.triton or not program.options.has_products:
        return program
    nodes, frozen = program.module.graph.nodes, program.weights
    seeds = [node for node in nodes if _is_depthwise(node) or _is_frozen_product(node, frozen)]
    waiting = seeds + [node.all_input_nodes[0] for node in seeds]
    chosen: set[fx.Node] = set()
    while waiting:
        if (node := waiting.pop()) not in chosen and _may_change(node, frozen):
            chosen.add(node)
            waiting += [*node.users, *node.all_input_nodes]
    return replace(program, channels_last=frozenset(chosen)) if chosen else program


def _may_change(node: fx.Node, frozen: frozenset[str]) -> bool:
    """Whether a node makes an image that only generated kernels see, and any of them can read."""
    image = node.meta.get("val")
    if not isinstance(image, torch.Tensor) or image.dim() not in (3, 4) or not image.is_cpu:
        return False
    generated = all(internals.operator_name(each.target) in RULES for each in (node, *node.users))
    return generated and not any(
        _gathers_windows(user, frozen) or _is_weight(node, user) for user in node.users
    )


def _weight(convolution: fx.Node) -> fx.Node:
    weight = convolution.args[1]
    assert isinstance(weight, fx.Node)
    return weight


def _weight_shape(node: fx.Node) -> list[int]:
    """That of a convolution, and otherwise empty."""
    if internals.operator_name(node.target) != "convolution":
        return []
    return [internals.example(size) for size in _weight(node).meta["val"].shape]


def _is_depthwise(node: fx.Node) -> bool:
    shape = _weight_shape(node)
    return bool(shape and shape[1] == 1 and node.args[-1] == shape[0] > 1)


def _is_frozen_product(node: fx.Node, frozen: frozenset[str]) -> bool:
    shape = _weight_shape(node)
    return bool(shape) and _weight(node).name in frozen and shape[1] >= FEWEST_CHANNELS


def _gathers_windows(node: fx.Node, frozen: frozenset[str]) -> bool:
    shape = _weight_shape(node)
    if all(size == 1 for size in shape[2:]) or _is_depthwise(node):
        return False
    settings = fx.map_arg(node.args[3:], lambda size: internals.example(size.meta["val"]))
    return not (_is_frozen_product(node, frozen) and reads_channels_last(shape, settings, True))


def _is_weight(node: fx.Node, user: fx.Node) -> bool:
    return bool(_weight_shape(user)) and node in user.args[1:]
