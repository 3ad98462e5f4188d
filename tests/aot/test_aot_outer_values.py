"""A graph is not reused after a value that its function read from outside has changed."""

import functools
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import jitlab
from jitlab.aot import aot_function, aot_module, nop, num_of_recompilations

WORLD = """
RATE, RATES, TABLE = 2, [2.0, 3.0], {"a": [2], "key": "a-secret"}
array, tensor, config = np.ones(2), torch.ones(2), types.SimpleNamespace(rate=2, unread=0)
settings = types.ModuleType("settings")
settings.RATE, activation = 2, torch.sin

class Scale:
    by = 2
    def __call__(self, x):
        return x * self.by * RATE
    @property
    def twice(self):
        return 2 * config.rate

scale, dropout = Scale(), nn.Threshold(5, 2)

def helper(x, by=2):
    return x * by * RATE

def closing():
    rate = 2
    def change():
        nonlocal rate
        rate = 5
    return lambda x: x * rate, change

closure, change_closure = closing()
decorated, bound = torch.no_grad()(helper), functools.partial(helper, by=3)
"""
CHANGES = [
    ("x * RATE", "RATE = 5"),
    ("x.long() * RATE", "RATE = 2.0"),
    ("x * globals()['RATE']", "RATE = 5"),
    ("x * RATES[-1]", "RATES.append(7.0)"),
    ("x * sum(RATES)", "RATES[0] = 7.0"),
    ("torch.stack([x * each for each in RATES])", "RATES.pop()"),
    ("x * TABLE['a'][0]", "TABLE['a'][0] = 5"),
    ("x * TABLE.get('b', 1)", "TABLE['b'] = 5"),
    ("x * config.rate", "config.rate = 5"),
    ("x * getattr(config, 'ra' + 'te')", "config.rate = 5"),
    ("x * settings.RATE", "settings.RATE = 5"),
    ("x * float(array[0])", "array[0] = 5"),
    ("x * tensor", "tensor = torch.zeros(2)"),
    ("activation(x)", "activation = torch.cos"),
    ("closure(x)", "change_closure()"),
    ("helper(x)", "RATE = 5"),
    ("helper(x)", "helper.__defaults__ = (5,)"),
    ("helper(x)", "def helper(x): return -x"),
    ("decorated(x)", "RATE = 5"),
    ("bound(x)", "RATE = 5"),
    ("scale(x)", "scale.by = 5"),
    ("scale(x)", "Scale.by = 5"),
    ("scale(x)", "RATE = 5"),
    ("x * scale.twice", "config.rate = 5"),
    ("dropout(x)", "dropout.value = 5"),
]


def world(expression):
    names = {"__name__": __name__, "torch": torch, "nn": nn, "np": np}
    names |= {"types": types, "functools": functools}
    exec(compile(f"{WORLD}\nf = lambda x: {expression}", __file__, "exec"), names)
    return names


@pytest.mark.parametrize(("expression", "change"), CHANGES)
def test_a_change_is_seen_and_nothing_else_compiles(expression, change):
    names, x = world(expression), torch.ones(2)
    compiled = aot_function(names["f"], nop)
    before = compiled(x)
    assert torch.equal(compiled(x), names["f"](x)) and num_of_recompilations() == 1
    exec(compile(change, __file__, "exec"), names)
    after = names["f"](x)
    assert after.dtype != before.dtype or not torch.equal(after, before)
    torch.testing.assert_close(compiled(x), after)


def test_what_is_not_read_may_change_and_the_report_names_what_was():
    names, x = world("x * config.rate * tensor * len(TABLE)"), torch.ones(2)
    compiled = aot_function(names["f"], nop)
    compiled(x)
    exec("config.unread = RATE = 9; tensor.mul_(3)", names)
    assert torch.equal(compiled(x), names["f"](x)) and num_of_recompilations() == 1
    for rate in (5, 2):
        names["config"].rate = rate
        compiled(x)
    report = jitlab.report(compiled)
    assert [each.reason for each in report.recompiles] == ["`config.rate` changed from 2 to 5"]
    assert "a-secret" not in str(report.graphs)


def test_what_the_trace_itself_changes_does_not_compile_again():
    traces = []
    compiled = aot_function(lambda x: traces.append(1) or x * 2, nop)
    for _ in range(3):
        compiled(torch.ones(2))
    assert num_of_recompilations() == 1


def test_a_modules_list_is_seen_and_its_weights_are_not_pinned():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.gains = nn.Linear(2, 2), [2.0]

        def forward(self, x):
            return self.fc(x) * self.gains[0]

    net, x = Net(), torch.ones(2)
    compiled = aot_module(net, nop)
    compiled(x)
    net.fc.weight = nn.Parameter(torch.eye(2))
    assert torch.equal(compiled(x), net(x)) and num_of_recompilations() == 1
    net.gains[0] = 5.0
    assert torch.equal(compiled(x), net(x))
    freed = weakref.ref(net)
    del net, compiled
    gc.collect()
    assert freed() is None
