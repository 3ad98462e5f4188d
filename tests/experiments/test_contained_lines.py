"""What `fix` works out about the lines that it contains holds in later calls of other kinds."""

import pytest
import torch

import jitlab
from tests.experiments.judge import assert_repairs, dedented, plain, repaired, with_slow

SIZES = {
    "numbers in a list": ("""
        import statistics
        def f(x):
            shape = [*x.shape]
            middle = torch.full(shape, statistics.median(x[0, :1].tolist()))
            return x.sin().exp() + middle
        out = f(torch.ones(2, 2))
    """, "out = f(torch.ones(2, 5))"),
    "a count of blocks": ("""
        import statistics
        def f(x):
            middles = torch.tensor([statistics.median(part.tolist()) for part in x.split(100)])
            return x.sin() + middles.sum()
        out = f(torch.ones(4))
    """, "out = f(torch.arange(350.0))"),
    "a variable that only one side sets": ("""
        import statistics
        def f(x, mode="centred"):
            x = x.sin().exp()
            values = x.tolist()
            if mode == "centred":
                middle = torch.tensor(statistics.median(values))
            x = x.cos().tanh()
            return x - middle if mode == "centred" else x
        out = f(torch.arange(4.0))
    """, "out = f(torch.arange(7.0)), f(torch.ones(2), 'plain')"),
}  # fmt: skip


@pytest.mark.parametrize("kind", with_slow(SIZES, "a count of blocks"))
def test_the_operator_takes_other_sizes(shell, kind):
    body, later = SIZES[kind]
    repair = repaired(shell, body)
    assert "repairs.contained(" in (repair.cell or ""), repr(repair)
    shell.run(repair.cell + later, may_fail=False)
    torch.testing.assert_close(shell["out"], plain(dedented(body) + later)[0]["out"])


@pytest.mark.slow
def test_a_value_that_one_side_uses_is_contained_only_while_it_needs_no_gradient(shell):
    body = """
        def f(x, count):
            x = x.sin().exp().cos().tanh().sigmoid()
            if count == 0:
                x = x.mean()
            else:
                x = x.sum() / count
            return x + 1
        out = f(torch.ones(3, requires_grad=True), torch.tensor(2.0))
    """
    cell = repaired(shell, body).cell
    assert_repairs(shell, body, cell)
    count = torch.zeros((), requires_grad=True)
    shell["f"](torch.ones(3, requires_grad=True), count).backward()
    assert count.grad is None


def test_each_kind_of_layer_that_the_lines_call_is_sampled(shell):
    body = """
        class Routed(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
            def forward(self, x):
                return (self.a, self.b)[int(x.sum() > 20)](x)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.Tanh(), Routed()])
            def forward(self, x):
                for layer in self.layers:
                    x = layer(x).exp()
                return x
        net = Net()
        with torch.no_grad():
            out = net(torch.ones(1, 2))
    """
    assert_repairs(shell, body, repaired(shell, body).cell)
    net = shell["net"]
    net(torch.ones(1, 2)).sum().backward()
    assert net.layers[1].a.weight.grad.any() and net.layers[1].b.weight.grad is None


def test_lines_with_a_write_that_no_call_completes_are_only_offered(shell):
    body = """
        def f(x):
            y = x.sin().exp().cos()
            if y.sum() > 1e9:
                y[0] = y.view(7, 11).sum()
            return y.tanh()
        out = f(torch.ones(2))
    """
    repair = repaired(shell, body)
    assert repair.cell is None
    assert any("comes to write `y`" in each.reason for each in repair.attempts), repr(repair)


def test_lines_that_set_an_object_up_in_its_first_call_are_not_contained(shell):
    body = """
        class Late(nn.Module):
            def build(self, is_new):
                if is_new:
                    self.layer = nn.Linear(2, 2)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.late, self.is_new = Late(), True
            def forward(self, x):
                self.late.build(self.is_new)
                self.is_new = False
                return getattr(self.late, "layer", torch.cos)(x.sin())
        net = torch.compile(Net(), backend="aot_eager")
    """
    shell.run(dedented(body), may_fail=False)
    repair = jitlab.fix(shell["net"], (torch.ones(2),))
    tried = [each for each in repair.attempts if "one operator" in each.change]
    assert [each.outcome for each in tried] == ["declined"], repr(repair)
    assert "change a Python object" in tried[0].reason


def test_an_operator_gives_a_python_int(shell):
    body = """
        def f(x):
            x = x.sin().exp().cos()
            count = len(set(x.argmin(1).tolist()))
            return x.tanh().sigmoid() / count, count
        out = f(torch.eye(3))
    """
    cell, later = repaired(shell, body).cell, "out = f(torch.ones(3, 3))\n"
    assert_repairs(shell, dedented(body) + later, cell + later)
    assert type(shell["out"][1]) is int


def test_the_result_of_a_layer_that_contained_lines_make_requires_grad(shell):
    body = """
        def f(x):
            x = x.sin().exp().cos().tanh().sigmoid()
            y = nn.Linear(x.shape[1], 1)(x)
            return y.relu().exp()
        out = f(torch.ones(8, 2))
    """
    assert_repairs(shell, body, repaired(shell, body).cell)
    assert shell["out"].requires_grad
