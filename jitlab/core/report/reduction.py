"""The result of `reduce`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from jitlab.core.errors import JitlabError, UsageError
from jitlab.core.report.base import Data, Location, Shown
from jitlab.core.report.disk import write_whole
from jitlab.core.report.measurements import Call

FailureKind = Literal["exception", "mismatch", "death", "hang"]


class KeptLine(Data):
    """A line that some of a reduction's operations come from."""

    location: Location
    text: str = ""
    ops: list[str] = []


class Reduction(Shown):
    """A failing call, shrunk to a script."""

    target: str
    kind: FailureKind | None = None
    """How the call fails. None if it does not."""
    failure: str = ""
    script: str | None = None
    """None if no script failed in the same way. `notes` then say why."""
    script_failure: str = ""
    ops: list[str] = []
    """The names of the operations that are left."""
    ops_before: int = 0
    made_from: Literal["graph", "source"] = "graph"
    """Whether a traced graph was shrunk, or the function's statements."""
    lines: list[KeptLine] = []
    stage: str = ""
    """The first that fails: "dynamo", "aotautograd", or the name of the backend."""
    part: str = ""
    """The lowering, decomposition or pass without which the script is right, if one was found."""
    cures_call: bool | None = None
    """Whether the user's call is right without `part` too. None if that was not tried."""
    blame: list[str] = []
    """Sentences on what the experiments showed."""
    real_inputs: list[str] = []
    """The script's inputs that have the user's values, as seeded ones did not fail."""
    own_source: list[str] = []
    """The user's functions, classes and operators whose source is in the script."""
    own_strings: list[str] = []
    """The strings in that source, and in the user's values that the script has."""
    needs_values: bool = False
    """Some real inputs are too large to write out, so the script reads a file beside it."""
    values: bytes = b""
    """That file. A report does not keep it."""
    confirmed: bool = False
    """The script has failed in a new process."""
    versions: dict[str, str] = {}
    issue: str = ""
    """Markdown, to paste into a bug report."""
    trials: int = 0
    seconds: float = 0.0
    stopped_by: Literal["", "budget", "interrupt"] = ""
    notes: list[str] = []
    location: Location | None = None
    call: Call | None = None

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the script to a `.py` file, and any values that it needs to a `.pt` beside it.

        A file that holds anything else is replaced only with `overwrite`.
        """
        file = Path(path).expanduser()
        if self.script is None:
            raise JitlabError(f"There is no script to save: `{self.target}` was not reduced.")
        if self.needs_values and not self.values:
            raise JitlabError(
                "This script reads your real values, which a report does not keep. "
                "Save the result that `reduce` returned."
            )
        require_script_path(file)
        contents = {file: self.script.encode()}
        contents |= {file.with_suffix(".pt"): self.values} if self.needs_values else {}
        if not overwrite:
            require_absent(each for each, new in contents.items() if not _holds(each, new))
        for each, new in contents.items():
            write_whole(each, new)


def _holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content


def require_absent(files: Iterable[Path]) -> None:
    for file in filter(os.path.lexists, files):
        raise UsageError(
            f"{file} exists, so nothing was written. Choose another name, or replace the file "
            "with `--overwrite` (`overwrite=True`)."
        )


def require_script_path(file: Path) -> None:
    if file.suffix != ".py" or file.is_dir() or not file.parent.is_dir():
        raise UsageError(
            f"Cannot write a script to {str(file)!r}: name a `.py` file in a folder that exists."
        )
