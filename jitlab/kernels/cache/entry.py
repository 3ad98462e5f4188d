"""A compiled graph as text and plain data, from which any process can load its program."""

import pickle
import zlib
from dataclasses import dataclass
from typing import Any

from jitlab.core.report import Kernel, Phase, Stage
from jitlab.core.torch_api import pickling
from jitlab.core.torch_api.autograd_cache import Uncacheable
from jitlab.kernels import internals
from jitlab.kernels.compiler import GeneratedCode


@dataclass
class Entry:
    phase: Phase
    code: GeneratedCode
    """It has no stages and no nests, which would keep the graph and its fake tensors alive."""
    example_inputs: Any
    listings: tuple[dict[str, Stage], list[Kernel]] | None = None
    """What the inspector shows, if the compile was recorded."""

    def to_bytes(self, needs_listings: bool) -> bytes:
        if needs_listings and not self.listings:
            raise Uncacheable("The recording ended before the first backward.")
        for value in filter(internals.is_bound_to_process, self.code.driver.namespace.values()):
            raise Uncacheable(f"What the operator `{value}` runs cannot be saved.")
        try:
            with internals.real_tensors():
                return zlib.compress(pickling.dumps(self), level=1)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise Uncacheable(f"A constant of the program cannot be saved: {error}") from error

    @staticmethod
    def from_bytes(saved: bytes) -> "Entry":
        entry: Entry = pickle.loads(zlib.decompress(saved))
        return entry
