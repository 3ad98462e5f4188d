"""Each kind of cause is repaired, and what would be wrong for another call is not."""

import pytest

from tests.experiments.judge import assert_repairs, repaired, with_offer, with_slow

KINDS = {
    "where": ("torch.where(", """
        def f(x):
            x = x.tanh()
            if x.sum() > 0:  # The usual case.
                y = x * 2
            else:
                y = 1 - x
            return y.sin()
        out = f(torch.ones(3)), f(-torch.ones(3))
    """),
    "early return": ("torch.cond(", """
        def f(x):
            x = x.sin()
            if not x.any():
                return x
            norm = x.norm()
            return x / norm
        out = f(torch.ones(3)), f(torch.zeros(3))
    """),
    "elif": ("total > 1", """
        def f(x):
            total = x.sum()
            if total > 1:
                y = x / total
            elif total < -1:
                y = x.exp()
            else:
                y = x
            return y + 1
        out = [f(torch.full((2,), v)) for v in (-3.0, 0.0, 3.0)]
    """),
    "a constant": ("the_rest(0.1", """
        def f(x):
            gain = 0.1 if x.mean() > 0 else 3
            return (x * gain).tanh()
        out = f(torch.ones(3).double()), f(-torch.ones(3).double())
    """),
    "shortcut": ("x.masked_fill", """
        def f(x):
            mask = x.isnan()
            if mask.any():
                x = x.masked_fill(mask, 0)
            return x + 1
        out = f(torch.ones(2)), f(torch.tensor([1, torch.nan]))
    """),
    "while": ("torch.while_loop(", """
        def f(x):
            while x.abs().max() > 1:
                x = x / 2
            return x + 1
        out = f(torch.full((2,), 9.0)), f(torch.zeros(2))
    """),
    "a break behind a loop's": ("reorderable_logging_functions", """
        def f(x):
            for _ in range(2):
                x = x * x.sum().item()
                print("step")
            return x
        out = f(torch.ones(2))
    """),
    "logging": ("@torch.compiler.disable", """
        import logging
        log = logging.getLogger("quiet")
        def f(x):
            x = x.sum(0)
            log.debug("shape %s", x.shape)
            if x.dim():
                x = x.sum(0)
            return x.sin()
        out = f(torch.ones(2, 3))
    """),
    "a print before a write": ("@jitlab.repairs.contained()", """
        def f(x):
            h = x * 2
            print(h)
            return h.relu_().sin()
        out = f(-torch.ones(2))
    """),
    "dropout that only training reaches": ("repairs.contained(", """
        class Net(nn.Linear):
            def forward(self, x):
                h = super().forward(x)
                if h.std() > 0.01:
                    h = h * 2
                    if self.training:
                        h = nn.functional.dropout(h, 0.5)
                return h
        net = Net(8, 8).eval()
        out = net(torch.randn(2, 8))
    """),
    "a size that is taken for data": ("torch.empty(x.size(), dtype=torch.float32", """
        def f(x):
            return x.cos().sum() * torch.FloatTensor(x.size()).fill_(2).sum()
        out = f(torch.ones(2, 2))
    """),
    "no fake kernel": ("_eager_in_f(x.cos())", """
        @torch.library.custom_op("repaired::sine", mutates_args=())
        def _sine(x: torch.Tensor) -> torch.Tensor:
            return x.sin()
        def f(x):
            return _sine(x.cos()).exp()
        out = f(torch.ones(2))
    """),
    "mask": ("capture_dynamic_output_shape_ops", """
        def f(x):
            return x[x > 0].sum() * 2
        out = f(torch.tensor([1.0, -1.0])), f(-torch.ones(2))
    """),
    "slice bound": ("capture_scalar_outputs", """
        def f(x, n):
            return (x.sin()[:, :n] * 2).sum()
        out = [f(torch.ones(2, 4), torch.tensor(n)) for n in (1, 3, 2)]
    """),
    "numpy": ("int(np.prod(rates))", """
        import numpy as np
        class Up(nn.Module):
            def __init__(self, rates):
                super().__init__()
                self.factor = np.prod(rates)
            def forward(self, x):
                return nn.functional.interpolate(x.sin(), scale_factor=self.factor).cos()
        net = Up([1, 2])
        out = net(torch.ones(1, 1, 3))
    """),
    "counter": ("allow_unspec_int_on_nn_module", """
        class Ramp(nn.Module):
            steps = 0
            def forward(self, x):
                self.steps += 1
                return x * self.steps
        net = Ramp()
        out = [net(torch.ones(2)) for _ in range(6)]
    """),
    "learning rate": ("lr=torch.tensor(", """
        w = nn.Parameter(torch.ones(2))
        opt = torch.optim.SGD([w], lr=0.1)
        plan = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        def update():
            opt.step()
        for _ in range(5):
            w.grad = w.detach() * 2
            update()
            plan.step()
        out = w.detach()
    """),
    "growing list": ("_after_f(", """
        out = []
        def f(x):
            y = x.sin()
            out.append(y.sum())
            return y.cos()
        for n in range(5):
            f(torch.ones(2) * n)
    """),
    "sizes": ("--dynamic", """
        def f(x):
            return x.sum(0)
        out = [f(torch.ones(n, 2)) for n in (3, 4, 5)]
    """),
    "hook": ("--guard-hooks", """
        net = nn.Sequential(nn.Linear(2, 2))
        net(torch.ones(2))
        net[0].register_forward_hook(lambda module, args, y: y + 1)
        out = net(torch.ones(2))
    """),
    "autocast": ("backward_pass_autocast=off", """
        def f(h, w):
            with torch.autocast("cpu", enabled=False):
                return h @ w
        w = torch.ones(2, 2, requires_grad=True)
        with torch.autocast("cpu", dtype=torch.float16):
            loss = f(torch.full((2, 2), 1e5), w).sum()
        loss.backward()
        out = w.grad
    """),
    "operator": ('mutates_args=("x",)', """
        @torch.library.custom_op("repaired::clear", mutates_args=())
        def _clear(x: torch.Tensor) -> None:
            x.numpy().fill(0)
        def f(x):
            h = x * 3
            _clear(h)
            return h + 1
        out = f(torch.ones(2))
    """),
}  # fmt: skip


ONLY_OFFERED = ("elif", "while")
VARIANTS = ("elif", "a constant", "a break behind a loop's", "dropout that only training reaches",
            "slice bound", "sizes", "growing list")  # fmt: skip


@pytest.mark.parametrize("kind", with_slow(KINDS, *VARIANTS))
def test_it_is_repaired(shell, kind):
    has, body = KINDS[kind]
    repair = repaired(shell, body)
    if kind in ONLY_OFFERED:
        assert repair.of("offered"), repair
    else:
        assert repair.cell and repair.after.problems == [] and not repair.of("offered"), repair
    cell = with_offer(repair)
    assert_repairs(shell, body, cell)
    assert has in cell
    assert all(
        f"#{comment}" in cell for comment in (part.split("\n")[0] for part in body.split("#")[1:])
    )


UNSAFE = {
    "a side effect": ("declined", "does more than compute", """
        seen = []
        def f(x):
            if x.sum() > 0:
                seen.append(1)
                x = x + 1
            return x.sin()
        f(-torch.ones(2))
    """),
    "a write to the argument": ("declined", "in place", """
        def f(x):
            if x.sum() > 0:
                x += 1
            return x.sin()
        f(-torch.ones(2))
    """),
    "a guarded test": ("declined", "guard another", """
        def f(x, i):
            if (i < 2).all() and (x[i] > 0).all():
                x = x + 1
            return x.sin()
        f(torch.ones(2), torch.tensor([0]))
    """),
    "dropout on the side not taken": ("offered", "other random numbers", """
        def f(x):
            if x.sum() > 0:
                x = nn.functional.dropout(x) * 2
            return x.sin()
        f(-torch.ones(2))
    """),
    "a layer on one side": ("offered", "not None", """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
            def forward(self, x):
                return self.a(x) if x.sum() > 0 else self.b(x)
        net = Net()
        net(torch.ones(2))
    """),
    "a layer on one side in inference": ("offered", "not None", """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.BatchNorm1d(2)
            def forward(self, x):
                return self.norm(x) if x.sum() > 0 else x.sin()
        net = Net().eval()
        with torch.no_grad():
            net(torch.ones(3, 2))
    """),
    "a guarded norm": ("offered", "can become NaN", """
        def f(x, limit=1.0):
            norm = x.norm()
            if norm > limit:
                x = x * (limit / norm)
            return x + 1
        f(torch.ones(2))
    """),
    "a layer that runs a random number of times": ("offered", "not None", """
        import random
        random.seed(0)
        first, layer = nn.Linear(2, 64), nn.Linear(64, 64)
        def f(x):
            x = first(x).sin()
            for _ in range(random.randrange(4)):
                x = layer(x)
            return x.cos() @ x.t()
        f(torch.ones(99, 2))
    """),
    "an expert that is not used": ("offered", "not None", """
        experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
        def step(x):
            for number in x[0].long().unique().tolist():
                x = experts[number](x)
            (x.sin() @ x.t()).sum().backward()
        step(torch.zeros(9, 2))
    """),
    "a write that only some calls make": ("offered", "in every call", """
        def f(x):
            bad = x.isnan()
            if bad.any():
                x[bad] = 0
            return x * 2
        f(torch.tensor([1.0, torch.nan]))
    """),
    "an append before a write": ("offered", "used changed", """
        minima, act = [], nn.ReLU(inplace=True)
        def f(x):
            h = x * 2
            minima.append(h.min())
            return act(h)
        for i in range(4):
            f(torch.ones(3) + i)
    """),
}  # fmt: skip
UNSAFE_VARIANTS = (
    "a guarded test",
    "a guarded norm",
    "a write to the argument",
    "a layer on one side in inference",
    "an expert that is not used",
    "a layer that runs a random number of times",
)
PROMOTES, BROADCASTS = "x = x / 255 if x.max() > 1 else x", "x = x * 2 if score > 1 else x"


@pytest.mark.parametrize("line", with_slow([PROMOTES, BROADCASTS], BROADCASTS))
def test_where_is_not_used_if_it_could_promote_or_broadcast(shell, line):
    body = f"def f(x, score):\n    {line}\n    return x + 1\nf(torch.ones(2), torch.tensor(2.0))"
    assert "torch.where(" not in with_offer(repaired(shell, body))


@pytest.mark.parametrize("kind", with_slow(UNSAFE, *UNSAFE_VARIANTS))
def test_what_could_be_wrong_for_another_call_is_never_in_the_cell(shell, kind):
    outcome, says, body = UNSAFE[kind]
    repair = repaired(shell, body)
    assert (repair.cell, repair.patch) == (None, None)
    assert any(says in each.reason for each in repair.of(outcome)), repair
