"""What a value that Dynamo is tracing has been computed from, as its graph shows."""

import operator
from typing import Any

import torch
from torch import fx

from jitlab.core.report.causes import Origin
from jitlab.core.torch_api import versions

_WEAKEST_FIRST: tuple[Origin, ...] = ("constants", "state", "random", "data")
_WRITES = (operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv)
_TAKE_NO_DATA = ("new_", "zeros_like", "ones_like", "empty_like", "full_like")
_MOST_NODES = 200


def origin_of(variable: Any) -> Origin:
    """It is empty for a variable that is no node of the graph."""
    proxy = vars(variable.unwrap()).get("proxy") if variable.is_realized() else None
    if not isinstance(proxy, fx.Proxy):
        return ""
    found: set[Origin] = {"constants"}
    nodes = [proxy.node]
    for node in nodes:
        if origin := _own_origin(node):
            found.add(origin)
        # A draw such as `multinomial` reads its operands, but `rand_like` and `normal_` do not.
        if not origin or (origin == "random" and not _name(node).endswith(("_like", "_"))):
            nodes += [each for each in node.all_input_nodes if each not in nodes]
        nodes += [each for each in node.users if _writes_to(each, node) and each not in nodes]
        if "data" in found or len(nodes) > _MOST_NODES:
            return "data"
    return max(found, key=_WEAKEST_FIRST.index)


def _own_origin(node: fx.Node) -> Origin:
    """It is empty if the node's inputs decide."""
    value = node.meta.get("example_value")
    if isinstance(value, torch.Size) or (isinstance(value, torch.SymInt) and value.node.has_hint()):
        return "constants"
    if node.op == "get_attr":
        return "state"
    if node.op != "placeholder":
        name = _name(node)
        return (
            "random" if is_random(name) else "constants" if name.startswith(_TAKE_NO_DATA) else ""
        )
    source = getattr(node.meta.get("grapharg"), "source", None)
    if source is None:
        return "data"
    if type(source).__name__ == "RandomValueSource":
        return "random"
    is_held = any(table in versions.source_name(source) for table in ("._buffers", "._parameters"))
    return "state" if is_held else "data"


def is_random(name: str) -> bool:
    """Whether torch's operator of this name draws from a generator."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    is_seeded = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    # Dropout and attention are seeded too, but their results are mostly their operands' data.
    draws = is_seeded and not any(word in name for word in ("dropout", "attention", "rrelu"))
    return draws or name in ("random", "random_sample", "choice")


def _name(node: fx.Node) -> str:
    """Dynamo calls NumPy's functions through wrappers, whose names begin with "wrapped_"."""
    target: Any = node.target
    return str(getattr(target, "__name__", target)).removeprefix("wrapped_")


def _writes_to(user: fx.Node, node: fx.Node) -> bool:
    is_write = user.target in _WRITES or (user.op == "call_method" and _name(user).endswith("_"))
    return is_write and user.args[:1] == (node,)
