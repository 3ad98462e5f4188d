"""The real operands of a graph's operation that has raised, under the user's names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.live.operands import full_name, operand, range_of_indices
from jitlab.core.report import Cause
from jitlab.core.source.expressions import spelled

_OUT_OF_RANGE = re.compile(r"out of (bounds|range)|Class values must be")


def describe_node(
    cause: Cause,
    node: torch.fx.Node,
    values: Mapping[torch.fx.Node, Any],
    error: Exception,
    compiles: Sequence[CompileLog],
) -> None:
    """Fill in the callee, the module and the operands. `node` is of a graph among `compiles`."""
    own = (each for each in reversed(compiles) if node.name in each.graphs.nodes)
    compiled = next(own, None)
    is_of_an_index = isinstance(error, IndexError) or _OUT_OF_RANGE.search(str(error))
    cause.operands = []
    for given in node.all_input_nodes:
        facts = compiled.graphs.nodes.get(given.name) if compiled else None
        # Dynamo names any node but an input after its variable.
        name = (
            compiled.frame.names.plain(facts.source) if compiled and facts and facts.source else ""
        )
        found = operand(name or re.sub(r"^[lg]_+|_$", "", given.name), values[given])
        if is_of_an_index and found.shape is not None:
            found.value = range_of_indices(values[given])
        cause.operands.append(found)
    if callable(node.target):
        cause.callee = full_name(node.target)
    if compiled and (module := compiled.graphs.nodes[node.name].module):
        cause.module = spelled(compiled.frame.names.plain(module))
