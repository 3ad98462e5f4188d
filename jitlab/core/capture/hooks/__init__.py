"""Finds the hooks that touch compiled code, and where each one runs.

    a call's arguments and modules -> scan ----------------+
    a finished trace -> inlined, traced, functions --------+-> Ledger -> listing -> Report
    a run of a compiled graph -> tripwire -> watch, frozen +

torch's own registration functions are never patched. Importing this package switches it on.
"""

from jitlab.core.capture import journal, targets
from jitlab.core.capture.hooks import events, guarding, listing
from jitlab.core.capture.listener import listener

# These go first, to see Dynamo's objects as it left them.
listener.observers[:0] = [guarding.guard_global_hooks, events.on_record]
targets.preparations.append(events.before_call)
journal.describers.append(listing.describe)
