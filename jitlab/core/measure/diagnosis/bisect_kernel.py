"""Finds the first wrong kernel of a compiled call that gave a wrong result.

What each kernel writes is looked for among the values of the same graphs run with eager operators.
From the wrong result, the search goes back through the buffers that are not there.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from jitlab.core.measure.correctness.tolerance import BUFFER, distance
from jitlab.core.measure.intercept_kernels import intercepted
from jitlab.core.report import Kernel
from jitlab.core.targets.target import LiveProgram
from jitlab.core.torch_api.tensor_internals import tree_leaves
from jitlab.core.trials.state.pieces import is_dense

_AVERAGES = ("aten.mean.", "aten.var.", "aten.var_mean.")


@dataclass(eq=False)
class _Launch:
    kernel: Kernel
    order: int
    reads: list["_Write"] = field(default_factory=list)
    after: list["_Launch"] = field(default_factory=list)
    """The launches that last handled its buffers."""


@dataclass(eq=False)
class _Write:
    launch: _Launch
    values: torch.Tensor
    right: bool = False


class KernelBisector:
    def __init__(self, programs: Sequence[LiveProgram], run: Callable[[], object]) -> None:
        self._launches: list[_Launch] = []
        self._writes: list[_Write] = []
        self._latest: weakref.WeakKeyDictionary[Any, dict[int, _Write]] = (
            weakref.WeakKeyDictionary()
        )
        self._handled: weakref.WeakKeyDictionary[Any, _Launch] = weakref.WeakKeyDictionary()
        with intercepted(programs, self._record):
            run()
        # In half precision, eager rounds between operators and a fused kernel does not.
        half = any(w.values.is_floating_point() and w.values.itemsize < 4 for w in self._writes)
        self._rtol = BUFFER.relative(torch.bfloat16 if half else torch.float32)

    def _record(
        self, kernel: Kernel, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        launch = _Launch(kernel, len(self._launches))
        self._launches.append(launch)
        given = _tensors((args, kwargs))
        before = [tensor.clone() for tensor in given]
        for storage in (tensor.untyped_storage() for tensor in given):
            launch.reads += self._latest.get(storage, {}).values()
            launch.after += [self._handled[storage]] if storage in self._handled else []
        result = fn(*args, **kwargs)
        # A new buffer counts even if unchanged: its memory may hold the last run's answer.
        written = [
            tensor
            for tensor, old in zip(given, before, strict=True)
            if tensor.untyped_storage() not in self._latest or distance(tensor, old).any()
        ]
        for tensor in (*written, *_tensors(result)):
            write = _Write(launch, tensor.detach().flatten().clone())
            self._writes.append(write)
            by_offset = self._latest.setdefault(tensor.untyped_storage(), {})
            by_offset[int(tensor.storage_offset())] = write
        for tensor in (*given, *_tensors(result)):
            self._handled[tensor.untyped_storage()] = launch
        return result

    def see(self, node: torch.fx.Node, operands: Any, value: Any) -> None:
        """Clear the buffers that hold `value`, which is the reference's for `node`."""
        references = _tensors(value)
        if str(node.target).startswith(_AVERAGES):
            # Kernels keep the sums behind a mean or a variance, and divide where they use them.
            count = operands[0].numel()
            references += [each * (count // each.numel()) for each in references]
        for reference in map(torch.flatten, references):
            for write in self._writes:
                if not write.right and write.values.numel() == reference.numel():
                    write.right = not BUFFER.exceeded(write.values, reference, self._rtol).any()

    def first_wrong(self, results: Sequence[torch.Tensor]) -> Kernel | None:
        """`results` are the wrong values that came out of the call."""
        wrong = [write for write in self._writes if not write.right]
        final = [write for write in wrong if any(_same_values(write.values, r) for r in results)]
        waiting = [write.launch for write in final or wrong[-1:]]
        tainted: set[_Launch] = set()
        while waiting:
            if (launch := waiting.pop()) not in tainted:
                tainted.add(launch)
                waiting += [write.launch for write in launch.reads if not write.right]
        generated = [launch for launch in self._launches if launch.kernel.language != "library"]
        if not tainted:
            return generated[0].kernel if len(generated) == 1 else None
        first = min(tainted, key=lambda launch: launch.order)
        if first not in generated:
            # The library is eager's own. It was handed a value that is right for some other node,
            # as when a kernel skips its last step.
            feeding = [launch for launch in first.after if launch in generated]
            first = max(feeding, key=lambda launch: launch.order, default=first)
        return first.kernel


def _tensors(tree: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(tree)
    return [t for t in leaves if isinstance(t, torch.Tensor) and is_dense(t) and t.numel()]


def _same_values(values: torch.Tensor, result: torch.Tensor) -> bool:
    """In any order: a result may be a transposed view of the buffer."""
    if values.numel() != result.numel() or values.dtype != result.dtype or values.is_complex():
        return False
    return not distance(values.sort().values, result.flatten().sort().values).any()
