"""Where the supported torch versions differ. Each difference is probed for, not assumed.

Logs are read with this too, so torch is imported only where it is used.
"""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any


@functools.cache
def isolates_recompiles() -> bool:
    """Whether each `torch.compile` call can have a recompile budget of its own (from 2.13)."""
    import torch

    return "isolate_recompiles" in inspect.signature(torch.compile).parameters


def source_name(source: Any) -> str:
    """A Dynamo `Source`'s name, which is a method in some versions and a property in others."""
    return str(source.name() if callable(source.name) else source.name)


def innermost_backend(callback: Any) -> Any:
    """The backend object that `torch.compile` made, from under Dynamo's wrappers."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    under_ddp = getattr(getattr(callback, "__self__", None), "backend_compile_fn", None)
    return innermost_backend(under_ddp) if under_ddp else callback


def compile_id_of(function: Any, depth: int = 4) -> str | None:
    """The compile behind one of AOTAutograd's `autograd.Function`s; None if torch does not say.

    The one for a double backward reaches the first through closures, by a path that varies.
    """
    if isinstance(function, type) and hasattr(function, "metadata"):
        return getattr(function.metadata, "compile_id_str", None)
    if isinstance(function, functools.partial):
        inner = list(function.args)
    elif hasattr(function, "_forward_cls"):
        inner = [function._forward_cls]
    else:
        closure = getattr(getattr(function, "forward", function), "__closure__", None)
        inner = [cell.cell_contents for cell in closure or ()]
    return next(filter(None, (compile_id_of(each, depth - 1) for each in inner if depth)), None)


def invalidate(entry: Any, replacement: Any) -> None:
    """Empty one of Dynamo's cache entries, and give it guards that always fail."""
    from torch._C._dynamo import eval_frame

    if by_guards := getattr(eval_frame, "_invalidate_cache_entry", None):
        by_guards(entry.guard_manager, replacement)
    else:
        entry.guard_manager.extra_state.invalidate(entry, replacement)


def symbol_values(shape_env: Any) -> dict[Any, Any]:
    """The value of each symbol in the call that was traced."""
    fields = vars(shape_env)
    return dict(fields["backed_var_to_val" if "backed_var_to_val" in fields else "var_to_val"])


def possible_hook_body(node: Any) -> str:
    """The backward of an `autograd.Function` node, since 2.11 wraps a hook in one."""
    is_apply = getattr(node.target, "__name__", "") == "autograd_function_apply"
    return str(node.all_input_nodes[1].target) if is_apply else ""


def is_function_body(body: str) -> bool:
    """Whether a subgraph is such a backward, which the `eager` backend runs with no hook."""
    return body.rpartition(".")[2].startswith("bwd_body")


def inline_triton_kernels(program: str) -> Iterator[tuple[str, str]]:
    """The name and code of each Triton kernel that is not in a string, as from 2.16."""
    for block in program.split("\n\n\n"):
        if found := re.search(r"^@triton_heuristics\..*?^def (\w+)\(", block, re.M | re.DOTALL):
            yield found[1], block
