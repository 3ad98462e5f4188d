"""The faults that end a CUDA context: finding one that has happened, and stopping one before.

Where a CPU kernel raises for an index or a probability out of range, a CUDA kernel asserts on the
device. The error comes from some later call, and from then on every call raises.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_LOOKUPS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only", "embedding_renorm")
_WRAPPING = ("index_fill", "take", "put")
"""The operators with one `index` that accept a negative one."""
_CLASS_LOSSES = ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss")


class WouldAssert(RuntimeError):
    """An operator was not run, since a GPU would not have survived its arguments."""


def raise_late_errors() -> None:
    """Wait for the work that is queued. This raises if the device has met a fault."""
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    for index in range(torch.cuda.device_count()) if device == "cuda" else ():
        if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined, unused-ignore]
            torch.cuda.synchronize(index)
    torch.zeros((), device=device).item()


def is_device_lost() -> bool:
    """Whether a fault has left the device unusable for the rest of this process."""
    try:
        raise_late_errors()
    except RuntimeError:
        return True
    return False


class _Range(NamedTuple):
    what: str
    values: torch.Tensor
    low: float
    high: float


class AssertsOnHost(TorchDispatchMode):
    """Tests on the host what ATen's CUDA kernels assert, before each operator runs.

    It is for inputs that jitlab has made up. It acts alike on every device.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(op, "namespace", "") == "aten":
            given = {each.name: each.default_value for each in op._schema.arguments}
            given |= dict(zip(given, args, strict=False)) | kwargs
            name = op._opname.removesuffix("_")
            for what, values, low, high in _ranges(name, given):
                is_real = type(values) in (torch.Tensor, torch.nn.Parameter) and not values.is_meta
                if is_real and not ((values >= low) & (values <= high)).all():
                    raise WouldAssert(f"`{name}` would get {what} that is not in [{low}, {high}].")
        return op(*args, **kwargs)


def _ranges(name: str, given: Mapping[str, Any]) -> Iterator[_Range]:
    """The bounds that an operator's kernel asserts. Most are known by the names in its schema."""
    source: Any = given.get("self", given.get("weight"))
    if name in _LOOKUPS:
        yield _Range("an index", given["indices"].long(), 0, len(source) - 1)
        if "offsets" in given:
            yield _Range("an offset", given["offsets"].long(), 0, len(given["indices"]))
    elif name in _CLASS_LOSSES:
        target = given["target"].long()
        counted = target[target != given.get("ignore_index", -100)]
        yield _Range("a class", counted, 0, source.size(min(source.dim() - 1, 1)) - 1)
    elif name == "binary_cross_entropy":
        yield from (_Range("a probability", given[key], 0, 1) for key in ("self", "target"))
    elif name == "bernoulli" and torch.is_tensor(odds := given.get("p", source)):
        yield _Range("a probability", odds, 0, 1)
    elif name in ("_assert_async", "_functional_assert_async"):
        yield _Range("a condition", (source != 0).long(), 1, 1)
    elif name == "multinomial":
        yield _Range("a weight", source, 0, torch.finfo(source.dtype).max)
        yield _Range("a count of positive weights", (source > 0).sum(-1), 1, source.size(-1))
    elif name == "repeat_interleave" and torch.is_tensor(repeats := given.get("repeats")):
        yield _Range("a count", repeats.long(), 0, torch.iinfo(torch.int64).max)
        if (total := given.get("output_size")) is not None:
            yield _Range("a total count", repeats.sum(), total, total)
    elif name == "masked_scatter":
        picked = given["mask"].expand(torch.broadcast_shapes(given["mask"].shape, source.shape))
        yield _Range("a count", picked.sum(), 0, given["source"].numel())
    elif torch.is_tensor(index := given.get("index")) and torch.is_tensor(source):
        size = source.size(given["dim"]) if "dim" in given and source.dim() else source.numel()
        yield _Range("an index", index.long(), -size if name in _WRAPPING else 0, size - 1)
    elif isinstance(given.get("indices"), list | tuple) and "mask" not in given:
        yield from _advanced_indices(source, given["indices"])


def _advanced_indices(source: torch.Tensor, indices: Any) -> Iterator[_Range]:
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and dim < source.dim():
            yield _Range("an index", index.long(), -source.size(dim), source.size(dim) - 1)
        dim += index.dim() if is_mask else 1
