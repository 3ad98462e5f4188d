"""Works out how much memory a check will take, so that one that cannot fit is refused at once."""

import torch

from jitlab.core.errors import JitlabError
from jitlab.core.report.units import nbytes
from jitlab.core.trials import host_memory
from jitlab.core.trials.trial import Trial

_NEW_STATE = 2
"""How many tensors of a parameter's size an optimizer is taken to make at its first step."""


def require_fit(trial: Trial, backward: bool) -> None:
    """Raise unless there is room for two copies of all that the call will change."""
    reached = (each for _, each in trial.state.objects.values())
    stepped = made = 0
    for optimizer in (each for each in reached if isinstance(each, torch.optim.Optimizer)):
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            state = optimizer.state.get(parameter, {}).values()
            held = sum(_size(each) for each in state if isinstance(each, torch.Tensor))
            made += 0 if held else _NEW_STATE * _size(parameter)
            stepped += _size(parameter) + held
    has_gradients = (backward and torch.is_grad_enabled()) or stepped
    gradients = sum(_size(each) for _, each in trial.inputs) if has_gradients else 0
    # On a GPU, only the copies are on the host.
    live = gradients + made if trial.device.type == "cpu" else 0
    need = 2 * (stepped + made + gradients) + live
    if not host_memory.has_room(need):
        advice = (
            "Check the model's forward and backward without the optimizer's step"
            if stepped
            else "Leave the gradients out with `--no-backward`"
        )
        raise JitlabError(
            f"Checking `{trial.subject.name}` needs about {nbytes(need)} for copies of what it "
            f"computes, and only {nbytes(int(host_memory.free()))} of memory is free. "
            f"{advice}, or check one block of the model."
        )


def require_room(device: torch.device, need: int) -> None:
    """Raise `MemoryError` unless `need` more bytes fit on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = float(torch.cuda.mem_get_info(device)[0] + cached)
    else:
        free = host_memory.free()
    if need > free:
        raise MemoryError(f"It does not fit in the {nbytes(int(free))} that are left on {device}.")


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
