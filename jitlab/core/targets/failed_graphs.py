"""The graph behind an error, with its real inputs. Running it runs none of the user's Python."""

import itertools
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.listener import listener
from jitlab.core.replay import graph_spec
from jitlab.core.replay.graph_spec import BodySpec, GraphSpec
from jitlab.core.source.locations import Frame, current_stack, frames_of, is_library
from jitlab.core.targets.call_wrappers import running_target
from jitlab.core.torch_api import frames
from jitlab.core.torch_api.entrances import users_entrance_in

_ATTRIBUTE = "jitlab_graph"


class FailedGraph(NamedTuple):
    spec: GraphSpec
    inputs: list[Any]
    stack_traces: dict[str, str]
    """Of each node, by its name."""
    is_whole: bool = True
    """Otherwise it ends at an operation that could not be traced."""
    callers: Sequence[Frame] = ()
    """The stack of the call that failed, which may have been unwound since."""

    def __reduce__(self) -> tuple[Any, ...]:
        """An exception that the user catches keeps it, and may be sent to another process."""
        return type(None), ()


def keep_with_error(compiled: CompileLog) -> None:
    """The graph goes with the exception, since a journal holds no tensor."""
    from jitlab.core.torch_api.failed_traces import failed_trace

    error, target = sys.exception(), running_target()
    is_users = not target.private if target else any(map(users_entrance_in, frames.running()))
    if error and is_users and (trace := failed_trace(error)):
        # A backend may have changed the graph that it was given.
        spec = compiled.graphs.spec if trace.is_whole else graph_spec.without_modes(trace.module)
        traces = {node.name: node.stack_trace or "" for node in trace.module.graph.nodes}
        vars(error)[_ATTRIBUTE] = spec and FailedGraph(spec, trace.inputs, traces, trace.is_whole)


def take_from(error: Exception) -> FailedGraph | None:
    from jitlab.core.torch_api.graph_runs import failed_run

    graph: FailedGraph | None = vars(error).pop(_ATTRIBUTE, None)
    run = None if graph else failed_run(error)
    if run and (compiled := listener.compile_of(run[0])) and compiled.graphs.spec:
        traces = {name: facts.stack_trace for name, facts in compiled.graphs.nodes.items()}
        graph = FailedGraph(compiled.graphs.spec, run[1], traces)
    if graph is None or graph.spec.obstacle or _calls_users_function(graph.spec.body):
        return None
    left = traceback.walk_tb(error.__traceback__)
    outside = itertools.takewhile(lambda step: not frames.is_compile_wrapper(step[0]), left)
    return graph._replace(callers=[*current_stack(), *frames_of(outside)])


def _calls_users_function(body: BodySpec) -> bool:
    """Whether a node is a function from `allow_in_graph`, or contained lines. No operator is."""
    inner = (each for each in body.attributes.values() if isinstance(each, BodySpec))
    codes = (getattr(node.target, "__code__", None) for node in body.nodes)
    is_users = any(code and not is_library(code.co_filename) for code in codes)
    is_users |= any(str(node.target).startswith("jitlab.contained") for node in body.nodes)
    return is_users or any(map(_calls_users_function, inner))
