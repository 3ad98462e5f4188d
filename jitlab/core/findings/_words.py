"""Small pieces of wording that several rules share."""

import re
import textwrap
from collections.abc import Sequence

from jitlab.core.report import Location, Report

REDUCE = "`%jit_reduce` on the call, or `jitlab.reduce`, shrinks it to a short script."
_FOR_DEVELOPERS = re.compile(
    r"report (an|this) issue|file an issue|report a bug|Dynamo (developers|bug)|https?://|"
    r"Variable(Tracker)?\b|TORCH_?(LOGS|DYNAMO)|trace_rules|_SKIPLIST|skipfiles|^Hint: |backtrace|"
    r"Good luck|opcheck|most often comes from|changed in there"
)


def sentence(text: str, width: int = 300) -> str:
    """The first paragraph of something that torch said, less its notes to its own developers."""
    text = text.partition("Exception raised from ")[0]  # The stack of the C++ code follows.
    text = re.sub(r"\S*\.(cpp|h)\"?:\d+[:,]? ?|\(Triggered internally.*", "", text)
    head = re.split(r"\n\s*\n|\nfrom user code", text.strip())[0]
    parts = re.split(r"(?<=[.!?])\s+|\n", head)
    kept = " ".join(part for part in parts if not _FOR_DEVELOPERS.search(part))
    return textwrap.shorten(kept, width, placeholder="...")


def quoted(code: str, otherwise: str = "This line") -> str:
    """Source text as code, if it can be shown as that."""
    return f"`{code}`" if code and "`" not in code and len(code) <= 80 else otherwise


def listed(names: Sequence[str], most: int = 3) -> str:
    shown = [*names[:most], *([f"{len(names) - most} more"] if names[most:] else [])]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def in_library(location: Location | None, report: Report) -> bool:
    if location is None:
        return False
    source = report.sources.get(location.file)
    return source.library if source else "-packages" in location.file
