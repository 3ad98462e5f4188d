"""At a recompile for a new first size, whether that is the short last batch of a data loader."""

import gc
from collections.abc import Sized

from torch.utils.data import BatchSampler

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.parse.guard_failures import Miss
from jitlab.core.report.guards import Loader
from jitlab.core.torch_api import frames


def note_last_batch(compiled: CompileLog) -> None:
    misses = compiled.guards.misses
    if not any(map(_may_be_short, misses)):
        return
    # The loop's iterator is in no variable, so the samplers are found from their class.
    samplers = [each for each in gc.get_referrers(BatchSampler) if type(each) is BatchSampler]
    short = {
        (str(each.batch_size), str(len(each.sampler) % each.batch_size))
        for each in samplers
        if not each.drop_last and isinstance(each.sampler, Sized)
    }
    modules = {frame.f_globals.get("__name__") for frame in frames.callers()}
    loader: Loader = "Trainer" if "transformers.trainer" in modules else "DataLoader"
    for index, miss in enumerate(misses):
        fits = any(miss.expected in (full, "") and miss.actual == rest for full, rest in short)
        if fits and _may_be_short(miss):
            misses[index] = miss._replace(last_batch_of=loader)


def _may_be_short(miss: Miss) -> bool:
    if miss.cause != "size" or not miss.changed.endswith("[0]") or not miss.actual.isdecimal():
        return False
    # A size that is already open fails its guard only at 1.
    return int(miss.actual) < (int(miss.expected) if miss.expected.isdecimal() else 2)
