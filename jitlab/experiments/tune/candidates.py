"""The ways to compile that are worth a try, given what the present one compiles."""

import collections
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from jitlab.core.report import Graph
from jitlab.core.torch_api.options import backend_name, inductor_modes
from jitlab.core.torch_api.settings import full_names
from jitlab.core.trials.subject import Options
from jitlab.experiments.spelling import flags_of, merged

_FEWEST_BLOCKS = 3
_MEMORY_BUDGETS = (0.25, 0.5)
_PRODUCTS = re.compile(r"mm|linear|conv")


@dataclass(frozen=True)
class Candidate:
    changes: Options = field(default_factory=dict)
    """What it lays over the present options."""
    gives_up: str = ""
    blocks: str = ""
    """The path of a `ModuleList` within the module, whose blocks are compiled in its place."""
    topic: str = ""
    """Two candidates on one topic exclude each other."""
    is_users: bool = False

    def name(self, module: str) -> str:
        return " ".join(
            [*([f"{module}.{self.blocks}"] if self.blocks else []), *flags_of(self.changes)]
        )

    def over(self, options: Options) -> Options:
        """All its arguments for `jit`. Those of one backend mean nothing to another."""
        if backend_name(self.changes) != backend_name(options) and "backend" in self.changes:
            options = {key: each for key, each in options.items() if key not in ("mode", "options")}
        found = merged(options, self.changes)
        if found.get("mode") and found.get("options"):  # torch takes only one of the two.
            found["options"] = inductor_modes()[found.pop("mode")] | found["options"]
        return found

    def joined(self, other: "Candidate") -> "Candidate":
        gives_up = " ".join(filter(None, [self.gives_up, other.gives_up]))
        return Candidate(merged(self.changes, other.changes), gives_up, self.blocks or other.blocks)


@dataclass
class Facts:
    """What is known of the call once it has run as it is compiled now."""

    options: Options
    graphs: Sequence[Graph]
    module: torch.nn.Module | None
    device: str
    has_backward: bool
    has_parameters: bool
    goal: str


def candidates_for(facts: Facts) -> Iterator[Candidate]:
    """The likeliest to meet the goal come first, since the budget may not cover all."""
    found = [*_for_memory(facts), *_for_time(facts), *_for_compiling(facts)]
    first = {"memory": ("memory",), "compile": ("blocks", "backend")}.get(facts.goal, ())
    found.sort(key=lambda each: (each.topic not in first, each.topic == "memory"))
    return (each for each in found if each.blocks or each.over(facts.options) != facts.options)


def _for_memory(facts: Facts) -> Iterator[Candidate]:
    if facts.has_backward and full_names("activation_memory_budget"):
        for share in _MEMORY_BUDGETS:
            changes = {"settings": {"activation_memory_budget": share}}
            yield Candidate(changes, "Backward computes again what is not saved.", topic="memory")


def _for_time(facts: Facts) -> Iterator[Candidate]:
    def inductor(topic: str, gives_up: str, **changes: Any) -> Candidate:
        backend = {} if backend_name(facts.options) == "inductor" else {"backend": "inductor"}
        return Candidate(backend | changes, gives_up, topic=topic)

    graphs = facts.graphs
    yield inductor("backend", "")
    can_freeze = facts.has_parameters and not torch.is_grad_enabled()
    if can_freeze:
        frozen = "Frozen weights ignore later updates, and work only without gradients."
        # As an option it comes too late: Dynamo has made the weights inputs by then.
        yield inductor("freezing", frozen, settings={"freezing": True})
    if any(graph.symbols for graph in graphs):
        yield Candidate({"dynamic": False}, "Each new size compiles again.", topic="sizes")
    if len(graphs) > len({graph.frame for graph in graphs}):
        yield Candidate({"dynamic": True}, topic="sizes")
    if facts.device == "cuda":
        replayed = "Each call overwrites the results of the last, and each size is recorded anew."
        yield inductor("mode", replayed, mode="reduce-overhead")
    installed = "It needs jitlab to be installed."
    yield Candidate({"backend": "jitlab"}, installed, topic="backend")
    if can_freeze:
        changes = {"backend": "jitlab", "options": {"freezing": True}}
        unseen = "Frozen weights can miss a write to a few elements through `.data` or NumPy."
        yield Candidate(changes, f"{installed} {unseen}", topic="backend")
    if len({graph.frame for graph in graphs}) == 1:
        yield inductor("wrapper", "It compiles for longer.", options={"cpp_wrapper": True})
    nodes = (
        n for graph in graphs if "dynamo" in graph.stages for n in graph.stages["dynamo"].nodes
    )
    if any(_PRODUCTS.search(node.target) or "matmul" in node.target for node in nodes):
        tuned = "It compiles for much longer, and for this machine."
        if facts.device == "cuda":
            yield inductor("mode", tuned, mode="max-autotune-no-cudagraphs")
        elif can_freeze:  # On the CPU, Inductor has templates for frozen weights alone.
            settings = {"freezing": True, "max_autotune": True}
            yield inductor("freezing", f"{frozen} {tuned}", settings=settings)


def _for_compiling(facts: Facts) -> Iterator[Candidate]:
    modules = facts.module.named_modules() if facts.module else ()
    for path, blocks in ((p, m) for p, m in modules if isinstance(m, torch.nn.ModuleList)):
        alike = max(collections.Counter(map(type, blocks)).values(), default=0)
        if alike >= _FEWEST_BLOCKS and not re.search(r"\d+(\.|$)", path):
            yield Candidate({}, "The code between the blocks runs eagerly.", path, "blocks")
