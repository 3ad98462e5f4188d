"""The results of `fix` and `tune`."""

from typing import Any, Literal

from jitlab.core.report.base import Data, Location, Shown
from jitlab.core.report.measurements import Call, Charted, CheckOutcome


class Tally(Data):
    """What a private run of the program compiled."""

    graphs: int = 0
    breaks: int = 0
    """Those that are not on purpose."""
    recompiles: int = 0
    operations: int = 0
    """The tensor operations that were traced, in one version of each frame."""
    problems: list[str] = []
    """The code of each finding that calls for a fix."""
    time_s: float | None = None
    """The median of some repeats of each target's last call. None if they failed or compiled."""
    compiled_share: float | None = None
    """The part of the last call's tensor work that ran compiled. Contained lines did not."""


class EditedFile(Data):
    """A cell or a file, before and after a repair."""

    file: str
    before: str
    after: str
    cell: int | None = None
    cell_id: str | None = None


class Attempt(Data):
    """One change that was considered."""

    change: str
    outcome: Literal["kept", "offered", "failed", "declined"]
    """One that is "offered" works, but changes behaviour. One that is "declined" was never run."""
    reason: str = ""
    """What it changes, why it failed or is unsafe, or what to know of one that was kept."""
    code: str = ""
    """That of the finding which it is for."""
    location: Location | None = None
    patch: str = ""
    """The diff of an offered change, from the repaired code."""
    edited: list[EditedFile] = []
    """Of an offered change, each cell or file as it is now, and with this and all that was kept."""
    after: Tally | None = None
    """Of an offered change, what the program then compiles."""


class Repair(Shown):
    """The fixes that were tried, and what came of them."""

    attempts: list[Attempt] = []
    patch: str | None = None
    """A unified diff of all that was kept. None if nothing was."""
    cell: str | None = None
    """The whole repaired cell, from its `%%jit` line on."""
    edited: list[EditedFile] = []
    options: dict[str, str] = {}
    """The arguments of `jit` that were changed, each as code."""
    before: Tally | None = None
    after: Tally | None = None
    notes: list[str] = []
    target: str = ""
    made_at: float = 0.0

    def of(self, outcome: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome == outcome]


class Start(Data):
    """The time from compiling a call in a new process to its first result."""

    time_s: float
    cpu_s: float
    """Of the process, and of the compilers that it ran."""
    busy: bool = False
    """This start, or one that it is compared with, had to wait for a core."""

    @property
    def trusted_s(self) -> float:
        return self.cpu_s if self.busy else self.time_s


class Recipe(Data):
    """Code that puts a row into effect. Its label says when and where to run it."""

    label: str
    code: str


class TuningRow(Data):
    """One way to compile a call."""

    name: str
    options: dict[str, Any] = {}
    """Keyword arguments for `jit`. In a saved report, a value that is not data is its name."""
    outcome: CheckOutcome | Literal["error"] = "error"
    median_s: float | None = None
    speedup: float | None = None
    """The default's median over this one's, in the same rounds."""
    peak_nbytes: int | None = None
    compile_s: float | None = None
    """As it was measured in this process, with whatever the disk caches held."""
    graphs: int = 0
    blocks: str = ""
    """The container whose blocks are compiled, if the whole is not."""
    gives_up: str = ""
    error: str = ""
    is_trade_off: bool = False
    """No other row that matches eager is better in time, memory and compile time together."""
    interval: tuple[float, float] | None = None
    """The speed-up's 95% confidence interval."""
    busy: bool = False
    """Waiting for a core has widened `interval`."""
    withheld: bool = False
    """The machine was too busy for a verdict, so no view shows `median_s` or `speedup`."""
    saved_s: float = 0.0
    """How long Inductor once took over what it has now read from its disk cache."""
    is_eager: bool = False
    cold: Start | None = None
    """The start of a new process with empty disk caches."""
    second: Start | None = None
    """The start of a new process with the caches that an earlier one has left."""

    @property
    def starts(self) -> tuple[Start, ...]:
        return (self.cold, self.second) if self.cold and self.second else ()


class Tuning(Charted):
    """A search of the ways to compile a call. The first row is the present way."""

    target: str
    goal: Literal["time", "memory", "compile"] = "time"
    rows: list[TuningRow] = []
    best: TuningRow | None = None
    """The best way to compile. It is None if no row matches eager."""
    speedup: float | None = None
    """The best's over the default's, when the two were timed again."""
    interval: tuple[float, float] | None = None
    eager_s: float | None = None
    line: str = ""
    """The `%%jit` line of the best."""
    code: str = ""
    """The same in plain torch."""
    backward: bool = False
    interrupted: bool = False
    notes: list[str] = []
    location: Location | None = None
    call: Call | None = None
    busy: bool = False
    """Waiting for a core has widened `interval`."""
    undecided: bool = False
    """Another row looked better than the default, and the machine was too busy to tell."""
    eager_wins: bool = False
    """Eager is measurably better than `best`."""
    recipes: list[Recipe] = []
    caveats: list[str] = []
    """What could not be put back or measured, and what disturbed the timing."""
