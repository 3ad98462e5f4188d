"""Inductor's CUDA graphs, as under `mode="reduce-overhead"`. None of this has run on a GPU.

All the graphs of a device share one pool. A new run frees or overwrites whatever the last one
returned, gradients included, and a replay launches its kernels without Python.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

_TREES = "torch._inductor.cudagraph_trees"


def _managers() -> list[Any]:
    """This thread's. One that has recorded no graph may have none."""
    trees = sys.modules.get(_TREES)
    containers = getattr(trees.local, "tree_manager_containers", {}) if trees else {}
    return [each.tree_manager for each in containers.values() if each.tree_manager]


def has_live_outputs() -> bool:
    """Whether someone still holds a tensor that the next run of any graph would destroy."""
    nodes = (manager.current_node for manager in _managers())
    return any(node is not None and not node.all_outputs_are_dead() for node in nodes)


def is_about_held_outputs(error: Exception) -> bool:
    """Whether a recorded backward has refused to run because an output is still held."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) == (_TREES, "check_invariants")
        for frame in frames
    )


@contextlib.contextmanager
def bypassed(is_apart: bool = True) -> Iterator[set[object]]:
    """Each graph's program runs as Python, outside the pool. Yields a set of those that have.

    Inductor does the same for a call that it cannot record. Unless the block `is_apart` from what
    ran before, a backward in it ends the wait of a forward that was replayed.
    """
    ran: set[object] = set()
    if (trees := sys.modules.get(_TREES)) is None:
        yield ran
        return
    flags = [(each, each.running_forwards_with_pending_backwards) for each in _managers()]

    def run_program(manager: Any, inputs: list[Any], function_id: Any) -> Any:
        ran.add(function_id)
        return manager.ids_to_funcs[function_id].model(inputs)

    usual, trees.CUDAGraphTreeManager._run = trees.CUDAGraphTreeManager._run, run_program
    try:
        yield ran
    finally:
        trees.CUDAGraphTreeManager._run = usual
        for manager, was_pending in flags if is_apart else ():
            manager.running_forwards_with_pending_backwards = was_pending
