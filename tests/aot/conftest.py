import pytest
import torch
import torch.utils._pytree as pytree

from jitlab import aot


@pytest.fixture(autouse=True)
def empty_cache():
    aot.clear_compile_cache()


def _copy(arguments):
    """Copies that keep strides, offsets, and which arguments share memory or are one object."""
    storages, copies = {}, {}

    def copy(tensor):
        if id(tensor) not in copies:
            storage = tensor.untyped_storage()
            own = storages.setdefault(storage._cdata, storage.clone())
            fresh = tensor.new_empty(0).set_(
                own, tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            copies[id(tensor)] = fresh.requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return pytree.tree_map_only(torch.Tensor, copy, arguments)


def _outcome(function, arguments):
    args, kwargs = arguments = _copy(arguments)
    torch.manual_seed(1)
    result = function(*args, **kwargs)
    outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    inputs = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    differentiable = [output for output in outputs if output.requires_grad]
    # A view taken under no_grad requires grad, yet has no way back to its base.
    if differentiable and torch.is_grad_enabled():
        weights = [torch.arange(1.0, o.numel() + 1).view(o.shape).to(o) for o in differentiable]
        torch.autograd.backward(differentiable, weights)
    return {
        "result": result,
        "requires_grad": [output.requires_grad for output in outputs],
        "inputs": inputs,
        "gradients": [tensor.grad for tensor in inputs],
    }


@pytest.fixture(scope="session")
def agrees():
    """Checks one call's values, gradients and changes to its inputs against eager."""

    def check(compiled, eager, *args, **kwargs):
        expected = _outcome(eager, (args, kwargs))
        torch.testing.assert_close(_outcome(compiled, (args, kwargs)), expected, equal_nan=True)

    return check
