"""Works out how much memory a check will take, so that one that cannot fit is refused at once."""

import math
import resource
from pathlib import Path

import torch

from jitlab.core.errors import JitlabError
from jitlab.core.report.units import nbytes
from jitlab.core.trials.trial import Trial

_CGROUP = Path("/sys/fs/cgroup")
_LIMITS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
"""For each version of cgroups: its limit, and where it counts what the system cannot take back."""
_ALWAYS_FITS = 1 << 24
_NEW_STATE = 2
"""How many tensors of a parameter's size an optimizer is taken to make at its first step."""


def require_fit(trial: Trial, backward: bool, observations: int = 2) -> None:
    """Raise unless there is room for that many copies of all that the call will change."""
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
    need = observations * (stepped + made + gradients) + live
    if need > _ALWAYS_FITS and need > (free := free_on_host()):
        advice = (
            "Check the model's forward and backward without the optimizer's step"
            if stepped
            else "Leave the gradients out with `--no-backward`"
        )
        raise JitlabError(
            f"Checking `{trial.subject.name}` needs about {nbytes(need)} for copies of what it "
            f"computes, and only {nbytes(int(free))} of memory is free. {advice}, or check one "
            "block of the model."
        )


def require_room(device: torch.device, need: int) -> None:
    """Raise `MemoryError` unless `need` more bytes fit on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = float(torch.cuda.mem_get_info(device)[0] + cached)
    else:
        free = free_on_host()
    if need > free:
        raise MemoryError(f"It does not fit in the {nbytes(int(free))} that are left on {device}.")


def free_on_host() -> float:
    """The bytes that this process can still take. It is infinite where the system does not say."""
    free = [_figures(Path("/proc/meminfo")).get("MemAvailable:", math.inf) * 1024]
    for limit, statistics, used in _LIMITS:
        if (_CGROUP / limit).exists() and (text := (_CGROUP / limit).read_text().strip()).isdigit():
            free.append(int(text) - _figures(_CGROUP / statistics).get(used, 0))
    if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(most - _figures(Path("/proc/self/status")).get("VmSize:", 0) * 1024)
    return max(min(free), 0)


def _figures(path: Path) -> dict[str, float]:
    """The lines of one of the kernel's files that are a name and a number."""
    lines = (line.split() for line in (path.read_text() if path.exists() else "").splitlines())
    return {words[0]: int(words[1]) for words in lines if words[1:] and words[1].isdigit()}


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
