"""The text of a bug report. It has nothing of the user's but the script."""

import os
import platform
import re

import torch

from jitlab.core.report.reduction import Reduction

_VARIABLES = ("TORCHINDUCTOR_", "TORCHDYNAMO_")
_HOW = {
    "exception": "raises",
    "mismatch": "gives a wrong result",
    "death": "kills the process",
    "hang": "hangs",
}


def versions(gpu: bool) -> dict[str, str]:
    found = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
    }
    if gpu:
        found |= {"cuda": str(torch.version.cuda), "gpu": torch.cuda.get_device_name()}
    given = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    # Any other value may be an address or a password.
    shown = {name: value if value.isdecimal() else "(set)" for name, value in given.items()}
    return found | {name: value for name, value in shown.items() if not name.endswith("_DIR")}


def write(result: Reduction, log: str, findings: list[str]) -> str:
    """`findings` are the sentences of `result.blame` that are about the script."""
    assert result.kind and result.script
    ops = ", ".join(f"`{each}`" for each in list(dict.fromkeys(result.ops))[:4])
    summary = f"`torch.compile` {_HOW[result.kind]}{f' on {ops}' if ops else ''}; eager is right."
    parts = [
        "### Describe the bug",
        " ".join([summary, *findings]),
        _fenced(result.script, "python"),
    ]
    if result.needs_values:
        parts.append("The script reads the attached `.pt` file, which must have the same name.")
    listed = "\n".join(f"{name}: {value}" for name, value in result.versions.items())
    parts += ["### Error logs", _fenced(without_folders(log)), "### Versions", _fenced(listed)]
    return "\n\n".join(parts) + "\n"


def without_folders(text: str) -> str:
    """A path keeps its part within an installed package, or else its last name."""
    text = re.sub(r"""(?<![\w.])/[^\s"':]*/(?:site|dist)-packages/""", "", text)
    return re.sub(r"""(?<![\w./)\]])/(?:[^\s"':/]+/)+""", "", text)


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"
