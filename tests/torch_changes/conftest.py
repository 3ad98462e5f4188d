"""Small programs that between them make capture read everything that it reads of torch."""

import contextlib
import gc
import re
import time
import warnings

import msgspec
import pytest
import torch
from torch import nn

import jitlab
from jitlab.core.capture.listener import listener


def ones(rows=2):
    return torch.ones(rows, 4, requires_grad=True)


def breaks_and_recompiles():
    def step(x):
        x = x.sin()
        print(end="")
        return x + len(range(x.shape[0]))

    step = jitlab.jit(step, backend="eager")
    return step, [step(torch.ones(rows)) for rows in (2, 3)]


def data_dependent_size():
    found = jitlab.jit(lambda x: x.nonzero() + 1, backend="eager", fullgraph=True)
    return found, [found(torch.ones(3))]


def skipped_frame():
    def loop(x):
        for _ in range(2):
            x = x * x.sum().item()
        return x

    loop = jitlab.jit(loop, backend="eager")
    return loop, [loop(torch.ones(2))]


def error():
    wrong = jitlab.jit(lambda x: x @ x, backend="eager")
    with pytest.raises(RuntimeError):
        wrong(ones())
    return wrong, []


def late_hook():
    net = jitlab.jit(nn.Sequential(nn.ReLU(), nn.Tanh()), backend="eager")
    first = net(ones())
    net[0].register_forward_hook(lambda *_: None)
    return net, [first, net(ones())]


def guarded_hook():
    net = jitlab.jit(nn.Sequential(nn.ReLU()), backend="eager", guard_hooks=True)
    return net, [net(ones())]


def frozen_value():
    factor = [2.0]

    def step(x):
        y = x.cos()
        y.register_hook(lambda grad: grad * factor[0])
        return y.exp().sum()

    step, x = jitlab.jit(step, backend="aot_eager"), ones()
    loss = step(x)
    factor[0] = 3.0
    loss.backward()
    return step, [loss, x.grad]


def inductor():
    step, x = jitlab.jit(lambda x: (x.sin() * 3).sum(), options={"debug": False}), ones()
    loss = step(x)
    loss.backward()
    return step, [loss, x.grad]


def cold_inductor():
    with torch.compiler.config.patch(cache_key_tag=str(time.time_ns())):
        return inductor()


def bypassed_caches():
    step = jitlab.jit(lambda x: x @ x, options={"post_grad_custom_post_pass": id})
    return step, [step(torch.ones(2, 2))]


def recorded():
    with jitlab.record() as report:
        result = torch.compile(lambda x: x.exp(), backend="aot_eager")(torch.ones(2))
    return report, [result]


PROGRAMS = [
    breaks_and_recompiles, data_dependent_size, skipped_frame, error, late_hook, guarded_hook,
    recorded, frozen_value, inductor, cold_inductor, bypassed_caches,
]  # fmt: skip
# These differ from run to run. Of them, only whether they are filled in is compared.
VARYING = {"id", "guard_s", "compile_s", "phases", "code", "bytecode", "original_bytecode"}
VARYING |= {"programs", "traceback", "sources", "stack", "cost", "time_by_module", "time_by_line"}


def steady(value):
    if isinstance(value, dict):
        return {k: bool(v) if k in VARYING else steady(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return list(map(steady, value))
    return (
        re.sub(r"0x\w+|\d{6,}|Sequential_\d+|#\d+", "", value) if isinstance(value, str) else value
    )


def differences(old, new, path=""):
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}/{key}")
    elif old != new:
        yield f"{path}: {old!s:.60} -> {new!s:.60}"


class Run:
    """One run of a program in a fresh Dynamo, while `change` is in force."""

    def __init__(self, program, change=contextlib.nullcontext):
        torch._dynamo.reset()
        # A compile whose end an earlier change hid would take this run's records for its own.
        listener._latest.clear()
        gc.collect()
        with warnings.catch_warnings(action="ignore"), change():
            subject, results = program()
            report = jitlab.report(subject)
        self.results = [each.tolist() for each in results]
        self.codes = {finding.code for finding in report.findings}
        self.facts = steady(msgspec.to_builtins(report))


class Programs:
    """Each program's run on torch as it is."""

    def __init__(self):
        Run(inductor)  # From now on it comes from the disk cache.
        gc.freeze()  # Each run begins with a collection, which this keeps short.
        self.runs = {program: Run(program) for program in PROGRAMS}

    def run(self, program, change):
        return Run(program, change)

    def uses(self, spy):
        """For each thing that `spy(note)` notes, the programs that use it."""
        users = {}
        for program in PROGRAMS:
            used = set()
            Run(program, lambda: spy(used.add))  # noqa: B023
            for each in sorted(used, key=str):
                users.setdefault(each, []).append(program)
        return users

    def unowned_changes(self, program, change):
        """Where the report is not as it was, unless it owns up to a gap. The results must be."""
        usual, changed = self.runs[program], Run(program, change)
        assert changed.results == usual.results
        if "capture-incomplete" in changed.codes:
            return []
        return list(differences(usual.facts, changed.facts))[:3]


@pytest.fixture(scope="module")
def programs():
    yield Programs()
    gc.unfreeze()
