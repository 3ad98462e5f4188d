"""Where compile time went, from torch's begin and end events."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

PHASES = {
    "bytecode_tracing": "tracing",
    "backend_compile": "backend",
    "create_aot_dispatcher_function": "AOTAutograd",
    "inductor_compile": "Inductor",
    "compile_file": "building kernels",
    "async_compile.wait": "building kernels",
    "PyCodeCache.load_by_key_path": "building kernels",
    "build_guards": "guards",
    "entire_backward_compile": "backward",
}
_AUTOTUNING = re.compile(
    r".*_template_(autotuning|precompiling)|pad_mm_benchmark|benchmark_(codegened_module|fused_nodes)"
    r"|CachingAutotuner\.(benchmark_all_configs|coordinate_descent_tuning)"
)


class PhaseStack:
    """Follows the events of one compile. Time in a nested phase is not its parent's."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._open: list[str] = []
        self._since = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def current(self) -> str:
        return self._open[-1] if self._open else "tracing"

    def add(self, event: dict[str, Any]) -> None:
        phase = PHASES.get(event["name"])
        # A kernel that is tuned at its first run, after the compile, is no phase of that compile.
        if self._open and _AUTOTUNING.fullmatch(event["name"]):
            phase = "autotuning"
        if phase is None or event["ph"] not in "BE":
            return
        now = event["ts"] / 1e6
        if self._open:
            self.seconds[self._open[-1]] += max(now - self._since, 0.0)
        self._since = now
        if event["ph"] == "B":
            self._open.append("autotuning" if "autotuning" in self._open else phase)
        elif self._open:
            self._open.pop()

    def split(self, forward_s: float, backward_s: Iterable[float]) -> dict[str, float]:
        """Seconds per phase, which add up to the whole."""
        rest = forward_s + sum(backward_s) - sum(self.seconds.values())
        return {**self.seconds, "other": rest} if rest > 0 else dict(self.seconds)
