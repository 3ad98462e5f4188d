"""A package trusts its arguments, and reads out of bounds on wrong ones, so they are checked."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from jitlab.core.capture.parse.aoti_output import PackageInput
from jitlab.core.capture.parse.tensors import evaluate
from jitlab.core.errors import UsageError
from jitlab.core.report import Shape
from jitlab.core.report.exports import Export


def require_fit(
    name: str, inputs: Sequence[PackageInput], export: Export, leaves: Sequence[Any]
) -> None:
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if len(tensors) != len(inputs):
        raise UsageError(f"`{name}` takes {len(inputs)} tensors, and is given {len(tensors)}.")
    ports = {
        port.name: port.shape
        for port in export.signature
        if port.kind == "input" and port.shape is not None
    }
    inputs = _completed(inputs, list(ports.values()))
    symbols: dict[str, int] = {}
    for expected, tensor in zip(inputs, tensors, strict=True):
        for size, given in zip(expected.sizes, tensor.shape, strict=False):
            if isinstance(size, str) and size.isidentifier():
                symbols.setdefault(size, given)
    for port, expected, tensor in zip(ports, inputs, tensors, strict=True):
        if misfit := next(_misfits(expected, tensor, symbols), ""):
            raise UsageError(
                f"`{name}` was not run, since `{port}` {misfit}. A package does not check that, "
                "and would give a wrong result or crash."
            )


def _completed(inputs: Sequence[PackageInput], shapes: list[Shape]) -> list[PackageInput]:
    """The code of torch 2.11 has each symbol once, but the signature says which sizes are equal."""
    pairs = [
        list(zip(each.sizes, shape, strict=True))
        for each, shape in zip(inputs, shapes, strict=True)
    ]
    symbols = {name: size for sizes in pairs for size, name in sizes if size}
    return [
        replace(each, sizes=[symbols.get(name) if size is None else size for size, name in sizes])
        for each, sizes in zip(inputs, pairs, strict=True)
    ]


def _misfits(
    expected: PackageInput, tensor: torch.Tensor, symbols: dict[str, int]
) -> Iterator[str]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype != expected.dtype:
        yield f"is {dtype}, and it was built for {expected.dtype}"
    if expected.device and tensor.device.type != expected.device:
        yield f"is on {tensor.device}, and it was built for {expected.device}"
    if tensor.ndim != len(expected.sizes):
        yield f"has {tensor.ndim} dimensions, and it was built for {len(expected.sizes)}"
    # What cannot be worked out counts as 0.
    for axis, size in enumerate(expected.sizes):
        if (wanted := evaluate(size or 0, symbols)) and wanted != tensor.shape[axis]:
            why = "it was built for" if isinstance(size, int) else "the other sizes call for"
            yield f"has the size {tensor.shape[axis]} in dimension {axis}, where {why} {wanted}"
    # torch 2.11 does not write the strides that follow from open sizes.
    for axis in sorted({*range(tensor.ndim)} - {*expected.strides}):
        if tensor.shape[axis] > 1 and not tensor.stride(axis):
            yield f"has the stride 0 in dimension {axis}, and the package expects it to be dense"
    for axis, stride in expected.strides.items():
        wanted = evaluate(stride, symbols)
        if wanted and tensor.shape[axis] > 1 and wanted != tensor.stride(axis):
            yield (
                f"has the stride {tensor.stride(axis)} in dimension {axis}, where it was built "
                f"for {wanted}, the stride of the example"
            )
