from jitlab.core.trials.state.reach import Reach
from jitlab.core.trials.state.snapshot import Snapshot


def snapshot_of(roots):
    return Snapshot(Reach(roots))
