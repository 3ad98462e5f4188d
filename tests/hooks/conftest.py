import pytest

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 3)
        self.second = nn.Linear(3, 1)

    def forward(self, x):
        return self.second(self.first(x).tanh())

x = torch.ones(2, 3)
fired = []

def note(module, *tensors):
    if not isinstance(module, torch.fx.GraphModule):  # aot_eager's graphs get global hooks too.
        fired.append(type(module).__name__)

def double(module, args, output):
    return output * 2 if isinstance(output, torch.Tensor) else None
"""


@pytest.fixture
def lab(shell):
    """A notebook with a small model class and two hooks. It leaves no global hook behind."""
    import torch

    shell.run(MODEL, may_fail=False)
    yield shell
    for name, table in vars(torch.nn.modules.module).items():
        if name.startswith("_global_") and isinstance(table, dict):
            table.clear()
    torch.nn.modules.module._global_is_full_backward_hook = None


@pytest.fixture
def hook_operator():
    """Without it, as in torch 2.11, stacked hooks and hooks with symbolic values go wrong."""
    pytest.importorskip("torch._higher_order_ops.register_hook")


@pytest.fixture
def placed():
    def placements(report):
        assert report.gaps == []
        return [(hook.name, hook.kind, hook.owner, hook.placement) for hook in report.hooks]

    return placements


@pytest.fixture
def alarms():
    return lambda report: [f for f in report.findings if f.code.startswith("hook-")]
