"""The places where a kernel can be replaced: in a live program, or in a preview."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.parse.inductor_output import read_program
from jitlab.core.errors import UsageError
from jitlab.core.report import Kernel, Location
from jitlab.core.report.kernels import Edit
from jitlab.core.targets.edits import note_edit
from jitlab.core.targets.target import Compiled, LiveProgram
from jitlab.core.torch_api import pickling
from jitlab.kernels.preview.api import Previews
from jitlab.kernels.preview.inductor_program import InductorProgram, settings_of
from jitlab.kernels.preview.jitlab_program import GeneratorProgram
from jitlab.kernels.preview.programs import PortableProgram

_ORIGINALS = "jitlab_originals"
"""The global in which a live program keeps the kernels that edits have displaced."""


@dataclass
class Slot(ABC):
    target: Compiled
    kernel: Kernel
    on_gpu: bool

    @abstractmethod
    def pickled_program(self) -> bytes:
        """The program that calls the kernel, as it was generated."""

    @abstractmethod
    def replace(self, changes: dict[str, Any], library: bytes, at: Location | None) -> None:
        """`changes` are the fields of `Kernel` that the edit changes."""

    @abstractmethod
    def restore(self) -> None: ...


def slots_of(target: Compiled) -> list[Slot]:
    live: dict[tuple[str, ...], Slot] = {}
    on_gpu = {graph.id: graph.device.startswith("cuda") for graph in target.report().graphs}
    for program in target.programs():
        for kernel in program.kernels:
            if kernel.language != "library" and kernel.name in program.namespace:
                slot = LiveSlot(target, kernel, on_gpu[program.graph], program)
                live.setdefault(_key(kernel), slot)
    previews = (kernel for kernel in target.journal.notes.previews if _key(kernel) not in live)
    return [*live.values(), *(PreviewSlot(target, kernel, on_gpu=False) for kernel in previews)]


def _key(kernel: Kernel) -> tuple[str, ...]:
    return kernel.graph, kernel.phase, kernel.name


@dataclass
class LiveSlot(Slot):
    """Each compile has a namespace of its own, though torch's caches share the kernels in it."""

    program: LiveProgram

    @property
    def _compile(self) -> CompileLog:
        return next(each for each in self.target.journal.compiles if each.id == self.kernel.graph)

    def _portable(self) -> PortableProgram:
        code, namespace = self.program.code, dict(self.program.namespace)
        namespace |= namespace.pop(_ORIGINALS, {})
        if "generated_kernels" in namespace:
            interpreted = self.kernel.language == "triton" and not self.on_gpu
            return GeneratorProgram.of(code, namespace, "sm_90" if interpreted else None)
        settings = settings_of(self.target.options)
        if self.on_gpu and settings.get("triton.cudagraphs"):
            raise UsageError(
                f"`{self.target.name}` replays CUDA graphs, which would not see the edit. "
                "Compile it without them."
            )
        if read_program(code).definitions[self.kernel.name].choices:
            raise UsageError(
                f"`{self.kernel.name}` picks one of several kernels at run time. To edit one, "
                "compile without `triton.multi_kernel`."
            )
        return InductorProgram.of(code, namespace, settings)

    def pickled_program(self) -> bytes:
        return pickling.dumps(self._portable())

    def replace(self, changes: dict[str, Any], library: bytes, at: Location | None) -> None:
        namespace, kernel, journal = self.program.namespace, self.kernel, self.target.journal
        edited = self._portable().adopt(namespace, kernel.name, changes["code"], library)
        self.restore()
        namespace.setdefault(_ORIGINALS, {})[kernel.name] = namespace[kernel.name]
        namespace[kernel.name] = edited
        self._compile.graphs.edited[kernel.phase, kernel.name] = changes
        note_edit(journal, Edit(self.target.name, kernel.graph, kernel.phase, kernel.name, at))

    def restore(self) -> None:
        namespace, kernel, edits = (
            self.program.namespace,
            self.kernel,
            self.target.journal.notes.edits,
        )
        if self._compile.graphs.edited.pop((kernel.phase, kernel.name), None):
            namespace[kernel.name] = namespace[_ORIGINALS].pop(kernel.name)
        self._compile.report = None
        edits[:] = [e for e in edits if not (e.dropped and e.kernel == kernel.name)]
        edits[:] = [e for e in edits if (e.graph, e.phase, e.kernel) != _key(kernel)]


class PreviewSlot(Slot):
    """Nothing runs a preview's kernels, so an edit replaces what the report shows."""

    @property
    def _previews(self) -> Previews:
        return self.target.journal.parts.of(Previews)

    def pickled_program(self) -> bytes:
        return self._previews.programs[self.kernel.graph, self.kernel.phase]

    def replace(self, changes: dict[str, Any], library: bytes, at: Location | None) -> None:
        if not self.kernel.edited:
            self._previews.displaced[_key(self.kernel)] = self.kernel
        self._show(replace(self.kernel, **changes))

    def restore(self) -> None:
        self._show(self._previews.displaced.pop(_key(self.kernel)))

    def _show(self, kernel: Kernel) -> None:
        notes = self.target.journal.notes
        notes.previews = [kernel if each is self.kernel else each for each in notes.previews]
