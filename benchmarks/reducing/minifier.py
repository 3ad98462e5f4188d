"""Runs torch's minifier on a fault, as its documentation says to, in the best conditions for it.

Its scripts do not carry a planted fault, so they run in forks of the process that has planted it.
"""

import contextlib
import os
import re
import runpy
import sys
import time

import torch
from torch._dynamo import config

from jitlab.core.replay.processes import Died, run_in_copy

LIMIT_S = 300
_ERRORS, _ACCURACY = 2, 4


def with_torch(fault, folder):
    start = time.monotonic()
    os.chdir(folder)
    config.debug_dir_root = str(folder)
    for level in (_ERRORS, _ACCURACY):
        failure = _error_of(lambda level=level: _run(fault, level))
        if failure:
            break
    launchers = list(folder.rglob("minifier_launcher.py"))
    if not launchers:
        return f"no script, after {failure or 'it saw no fault'}"
    ended = _error_of(lambda: _script(launchers[0], "minify", "--no-isolate"))
    took = f"{time.monotonic() - start:.0f} s"
    if not (repro := folder / "repro.py").exists():
        return f"no script, as the launcher ended with {ended or 'nothing'}, {took}"
    ops = re.findall(r"= torch\.ops\.\w+\.(\w+)", repro.read_text())
    again = _error_of(lambda: _script(repro, "run"))
    return f"{len(ops)} ops ({', '.join(ops[:6])}), which give {again or 'no failure'}, {took}"


def _run(fault, level):
    with config.patch(repro_after="aot", repro_level=level):
        result = fault.fn(*fault.args)
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.backward(torch.randn_like(result))


def _script(path, *arguments):
    sys.argv = [str(path), *arguments]
    with contextlib.suppress(SystemExit):
        runpy.run_path(str(path), run_name="__main__")


def _error_of(run):
    def job(_):
        try:
            run()
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:70]}"
        return ""

    try:
        return run_in_copy(job, LIMIT_S)
    except Died as death:
        return death.cause
