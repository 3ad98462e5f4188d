"""Times the cold start and the second start of a way to compile, each in a new process."""

import os
import pickle
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from jitlab.core.errors import JitlabError
from jitlab.core.progress import OnProgress
from jitlab.core.replay.worker import CACHES, Worker
from jitlab.core.report.experiments import TuningRow
from jitlab.core.trials.modes import Modes
from jitlab.core.trials.trial import Trial
from jitlab.experiments.tune import new_process, recipes, sent_calls
from jitlab.experiments.tune.bindings import Binding
from jitlab.experiments.tune.candidates import Candidate, can_be_saved
from jitlab.experiments.tune.new_process import Answer

_LONGEST_S = 3600.0
_THREADS = "TORCHINDUCTOR_COMPILE_THREADS"


class Starts:
    """The processes run the code that tune shows, and then the calls into compiled code."""

    def __init__(self, progress: OnProgress) -> None:
        self._worker, self._progress = Worker(gpu=True), progress
        self._calls = self._worker.folder / "calls"
        self._caches = 0
        self._default: tuple[Answer, Answer] | None = None
        self.modes = Modes.now()
        """Those of the first call."""

    def close(self) -> None:
        self._worker.close()

    def record(
        self,
        trial: Trial,
        bindings: Sequence[Binding],
        own_calls: sent_calls.Calls,
        backward: bool,
        names: dict[str, Any],
    ) -> None:
        """It raises a `JitlabError` if the calls cannot be sent. `names` are for the options."""
        self.modes = sent_calls.write_calls(
            self._calls, trial, bindings, own_calls, backward, names
        )

    def measure(self, row: TuningRow, candidate: Candidate, plan: recipes.Plan) -> None:
        """Give `row` its starts. The default must come first."""
        plan = [
            (replace(each, name=sent_calls.name_of(n), state="eager", statement=""), options)
            for n, (each, options) in enumerate(plan)
        ]
        code, cache = recipes.torch_code(plan, candidate.blocks), self._new_cache()
        if candidate.saved_as == "cache artifacts":
            assert self._default is not None
            cold, code = self._default[0], f"{recipes.LOAD_ARTIFACTS}\n{code}"
        elif candidate.saved_as == "precompiled":
            code = recipes.loading_precompiled(plan[0][0])
            writing = recipes.precompiling(*plan[0], "*args, **kwargs", self.modes)
            cold = self._start(f"cold start of {row.name}", cache, f"{writing}\n{code}")
        else:
            is_saved = self._default is None and can_be_saved(plan[0][1])
            after = recipes.SAVE_ARTIFACTS if is_saved else ""
            cold = self._start(f"cold start of {row.name}", cache, code, after)
        second = self._start(f"second start of {row.name}", cache, code)
        row.cold, row.second = cold.start, second.start
        self._default = self._default or (cold, second)
        if candidate.saved_as:
            self._judge(row, second)

    def _judge(self, row: TuningRow, loaded: Answer) -> None:
        """What a file holds runs only in the new process, so it is held against the default."""
        assert self._default is not None
        if not (loaded.results and _are_close(*self._default)):
            row.outcome, row.error = "inconclusive", "Its results could not be compared."
        elif not _are_close(self._default[0], loaded):
            row.outcome, row.error = "mismatch", "Its results differ from the default's."

    def _new_cache(self) -> str:
        self._caches += 1
        return f"cache-{self._caches}"

    def _start(self, what: str, cache: str, before: str, after: str = "") -> Answer:
        self._progress(f"Timing the {what}, in a new process", None)
        folder = self._worker.folder
        script, answer = folder / "start.py", folder / "answer"
        variables = {name: str(folder / cache / name) for name in CACHES}
        # A worker compiles on one thread, and the user's process need not.
        variables |= {_THREADS: os.environ[_THREADS]} if _THREADS in os.environ else {}
        modules = list(sent_calls.users_modules())
        arguments = (str(self._calls), modules, before, after, str(answer))
        script.write_text(
            "import os, sys\n"
            f"del os.environ[{_THREADS!r}]\n"
            f"os.environ.update({variables!r})\n"
            f"sys.path[:] = {[os.path.abspath(each) for each in sys.path]!r}\n"  # noqa: PTH100
            f"from {new_process.__name__} import main\n"
            f"main{arguments!r}\n",
            encoding="utf-8",
        )
        status, _ = self._worker.run_script(script, _LONGEST_S)
        if status:
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            reason = answer.read_text() if status == new_process.RAISED else ending
            raise JitlabError(f"The {what} failed in a new process: {reason}")
        found: Answer = pickle.loads(answer.read_bytes())
        return found


def _are_close(one: Answer, other: Answer) -> bool:
    try:
        torch.testing.assert_close(one.results, other.results, equal_nan=True)
    except AssertionError:
        return False
    return True
