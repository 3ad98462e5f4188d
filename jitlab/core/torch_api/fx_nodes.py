"""The notes that torch leaves on the nodes of a live FX graph."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import fx

from jitlab.core.source.locations import is_library
from jitlab.core.torch_api import versions
from jitlab.core.torch_api.facts import NodeFacts


def live_sites(module: fx.GraphModule, path: str = "") -> Iterator[tuple[str, fx.Node]]:
    """Every node of `module` and of its subgraphs, with its site, such as "bwd_body_0.mul"."""
    for node in module.graph.nodes:
        yield path + node.name, node
    for name, child in module.named_children():
        if isinstance(child, fx.GraphModule):
            yield from live_sites(child, f"{path}{name}.")


def read_nodes(module: fx.GraphModule) -> dict[str, NodeFacts]:
    return {site: facts_of(node, site.removesuffix(node.name)) for site, node in live_sites(module)}


def facts_of(node: fx.Node, path: str = "") -> NodeFacts:
    meta = node.meta
    paths = [path for path, _ in meta.get("nn_module_stack", {}).values()]
    modules = [path for path in paths if not _is_librarys_global(path)] or paths
    source = getattr(meta.get("grapharg"), "source", None)
    trace = meta.get("stack_trace") or ""
    return NodeFacts(
        op=node.op,
        operation=node._pretty_print_target(node.target) if node.op[:4] == "call" else node.op,
        inputs=tuple(path + each.name for each in node.all_input_nodes),
        stack_trace=trace,
        module=modules[-1] if modules else "",
        source=versions.source_name(source) if source else "",
        ancestors=tuple(_ancestors(meta.get("from_node", ()))),
        autograd_node=meta.get("seq_nr"),
        is_backward=meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward"),
        sums_gradients="Gradient addition node" in trace,
        in_place=_is_in_place(node),
        checkpoint=meta.get("ac_graph_id"),
    )


def _is_librarys_global(path: str) -> bool:
    """transformers keeps some functions as modules, which are no part of the model."""
    found = re.match(r"G\['__import_(\w+)'\]", path)
    module = found and sys.modules.get(found[1].replace("_dot_", "."))
    return bool(module) and is_library(vars(module).get("__file__") or "")


def _is_in_place(node: fx.Node) -> bool:
    name = node.target if node.op == "call_method" else callee(node)
    by_name = re.fullmatch(r"[a-z]\w*[a-z]_|i(add|sub|mul|truediv|pow)|setitem", str(name))
    return bool(by_name or _asks_for_in_place(node) or "out" in node.kwargs)


def _asks_for_in_place(node: fx.Node) -> bool:
    """Layers such as `nn.LeakyReLU` pass their `inplace` on by position."""
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return bool((dict(zip(names, node.args, strict=False)) | dict(node.kwargs)).get("inplace"))


def _ancestors(sources: Any) -> Iterator[str]:
    for source in sources:
        # An exported program is where a build starts, whatever its nodes were once called.
        if not source.pass_name.startswith("ExportedProgram.module()"):
            yield from _ancestors(source.from_node)
        yield source.name


def callee(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", ""))


def hook_body(node: fx.Node) -> str:
    """The subgraph of the hook that a Dynamo node registers, if it does."""
    return str(node.args[1].target) if callee(node) == "register_hook" else ""  # type: ignore[union-attr]


def defers_hook(node: fx.Node) -> bool:
    return callee(node) == "_register_hook_trampoline"
