"""How much a call holds after each of the allocator's changes. Every peak is read from this."""

import collections
from collections.abc import Iterable

from jitlab.core.measure.timing.timed_call import TimedCall
from jitlab.core.torch_api import allocator, cuda_graphs
from jitlab.core.trials.subject import Variant


def levels(events: Iterable[allocator.Event]) -> dict[int, int]:
    """The bytes held, by the index of each change. Freeing what the call found is no change."""
    alive: collections.Counter[tuple[int, int]] = collections.Counter()
    found, held = {}, 0
    for time, event in enumerate(events):
        if isinstance(event, allocator.Change):
            block = event.address, abs(event.nbytes)
            if event.nbytes > 0 or alive[block]:
                alive[block] += 1 if event.nbytes > 0 else -1
                found[time] = held = held + event.nbytes
    return found


def peak_nbytes(timed: TimedCall, variant: Variant) -> int | None:
    if not allocator.can_record(timed.trial.device):
        return None
    # A replay asks nothing of the allocator, though the graph's pool holds its buffers for good.
    with variant.stance(), cuda_graphs.bypassed():
        work = timed.prepare(variant)
        with allocator.recording(timed.trial.device, addresses=False) as events:
            work()
    return max(levels(events).values(), default=0)
