"""The ways to compile that are worth a try, given what the present one compiles."""

import collections
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from jitlab.core.report import Graph
from jitlab.core.torch_api.options import backend_name, for_torch, inductor_modes, settings_of
from jitlab.core.torch_api.settings import full_names
from jitlab.core.trials.subject import Options
from jitlab.experiments.spelling import flags_of, merged

_FEWEST_BLOCKS = 3
_MEMORY_BUDGETS = (0.25, 0.5)
_FROZEN = (
    "Frozen weights ignore later updates: after an optimizer's step or `load_state_dict`, results "
    "are wrong, with no error. They work only without gradients."
)
_FROZEN_BY_JITLAB = (
    "Frozen weights follow an optimizer's step and `load_state_dict`. Results can be stale, with "
    "no error, after a write to only some elements through NumPy, `.data` or native code, or of a "
    "parameter that was made under inference mode."
)
_PRODUCTS = re.compile(r"mm|linear|conv")


@dataclass(frozen=True)
class Candidate:
    changes: Options = field(default_factory=dict)
    """What it lays over the present options."""
    gives_up: str = ""
    blocks: str | None = None
    """The path of a container within the module, whose blocks are compiled in its place."""
    topic: str = ""
    """Two candidates on one topic exclude each other."""
    is_users: bool = False
    saved_as: Literal["", "precompiled", "cache artifacts"] = ""
    """The file that its cold start writes, and its second start loads."""

    @property
    def needs_jitlab(self) -> bool:
        return self.changes.get("backend") == "jitlab"

    def name(self, module: str) -> str:
        blocks = [] if self.blocks is None else [f"{module}.{self.blocks or '*'}"]
        return self.saved_as or " ".join([*blocks, *flags_of(self.changes)]) or "default"

    def effect(self, options: Options) -> object:
        """It is equal for two candidates that compile alike, however each is spelt."""
        own = self.over(options)
        given = {key: each for key, each in for_torch(own).items() if each or key == "dynamic"}
        arguments = {"backend": "inductor", "dynamic": None} | given
        return self.blocks, self.saved_as, arguments, settings_of(own)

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
        blocks = other.blocks if self.blocks is None else self.blocks
        return Candidate(merged(self.changes, other.changes), gives_up, blocks)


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
    parts: int


def candidates_for(facts: Facts) -> Iterator[Candidate]:
    """Those that need only torch come first, and of them the likeliest to meet the goal."""
    if facts.goal == "compile":
        others = (each for each in _for_time(facts) if each.topic in ("backend", "sizes"))
        found = [*_by_block(facts), *_saved(facts), *others]
    elif facts.goal == "memory":
        found = [*_for_memory(facts), *_for_time(facts), *_by_block(facts)]
    else:
        found = [*_for_time(facts), *_by_block(facts), *_for_memory(facts)]
    return iter(sorted(found, key=lambda each: each.needs_jitlab))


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
    can_freeze = facts.has_parameters and not torch.is_grad_enabled() and facts.goal != "compile"
    if can_freeze:
        # As an option it comes too late: Dynamo has made the weights inputs by then.
        yield inductor("freezing", _FROZEN, settings={"freezing": True})
    if any(graph.symbols for graph in graphs):
        yield Candidate({"dynamic": False}, "Each new size compiles again.", topic="sizes")
    if facts.goal == "compile" or len(graphs) > len({graph.frame for graph in graphs}):
        yield Candidate({"dynamic": True}, topic="sizes")
    if facts.device == "cuda":
        replayed = "Each call overwrites the results of the last, and each size is recorded anew."
        yield inductor("mode", replayed, mode="reduce-overhead")
    installed = "It needs jitlab to be installed."
    yield Candidate({"backend": "jitlab"}, installed, topic="backend")
    if can_freeze:
        changes = {"backend": "jitlab", "options": {"freezing": True}}
        yield Candidate(changes, f"{installed} {_FROZEN_BY_JITLAB}", topic="backend")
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
            yield inductor("freezing", f"{_FROZEN} {tuned}", settings=settings)


def _by_block(facts: Facts) -> Iterator[Candidate]:
    for path, module in facts.module.named_modules() if facts.module else ():
        blocks = list(module.children())
        if isinstance(module, torch.nn.Sequential):  # Its single layers are no blocks.
            blocks = [each for each in blocks if any(True for _ in each.children())]
        elif not (path and isinstance(module, torch.nn.ModuleList)):
            continue
        alike = max(collections.Counter(map(type, blocks)).values(), default=0)
        if alike >= _FEWEST_BLOCKS and not re.search(r"(^|\.)\d+(\.|$)", path):
            yield Candidate({}, "The code between the blocks runs eagerly.", path, "blocks")


def can_be_saved(options: Options) -> bool:
    """Whether torch has anything to write to a file after such a compile."""
    return backend_name(options) == "inductor" and not torch.compiler.config.force_disable_caches


def _saved(facts: Facts) -> Iterator[Candidate]:
    if not can_be_saved(facts.options):
        return
    if len(facts.graphs) == facts.parts == 1:
        fixed = (
            "Write the file again after any change to the code or its globals, which torch does "
            "not notice. Other sizes or modes raise an error."
        )
        yield Candidate(gives_up=fixed, saved_as="precompiled")
    elsewhere = "Its second start had empty disk caches, as another machine of this kind has."
    yield Candidate(gives_up=elsewhere, saved_as="cache artifacts")
