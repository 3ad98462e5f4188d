"""A break's diagnosis and advice fit its operands."""

import pytest
import torch

from tests.findings.break_examples import CELL


def warned(report):
    return [f for f in report.findings if f.severity != "info" and f.caused_by is None]


@pytest.mark.parametrize(
    ("before", "line", "useless"),
    [
        ("_gru = nn.GRU(4, 4)", "x = _gru(x)[0]", "mkldnn"),
        ("", "x = x.sum(np.unique([1, 0]).tolist())", "torch.where"),
        ("", "x = torch.clamp(x, 0, x.max().data)", "capture_scalar_outputs"),
        ("", "for _ in range(2): x = x if random.random() < 0.5 else -x", "outside"),
        ("", "if x.sum() > 0: x[0] = 1", "torch.cond"),
        ("", "x = x.log() if x.min() > 0 else x", "NaN"),
        ("at = torch.tensor([9])", "x = x[at] if at.max() < 2 else x", "both sides"),
        ("", "if x.min() > 9: return x\n    x = torch.linalg.inv(x[:, :2])", "both sides"),
        ("", "n = x.sum().item(); m = n * 2\n    x = x if m > 0 else -x", "capture"),
        ("", "print('step', end='')", "reorderable"),
        ("", "rows = x.tolist()", "capture_scalar_outputs"),
        ("", "warnings.warn('old', FutureWarning)", "reorderable"),
        ("", "x = x * 2 if x.sum() > 0 else x", "--fullgraph"),
    ],
)
def test_advice_that_would_fail_is_not_given(shell, before, line, useless):
    [finding] = warned(shell.jit(CELL.format(before=before, line=line)))
    assert finding.fix and useless not in finding.fix


def test_a_numpy_scalar_is_traced_to_where_it_was_made(shell):
    [finding] = warned(
        shell.jit("""
        import numpy as np
        class Stretch(nn.Module):
            def __init__(self, rates):
                super().__init__()
                self.factor = np.prod(rates)
            def forward(self, x):
                return nn.functional.interpolate(x.sin(), scale_factor=self.factor).cos()
        net = Stretch([2, 3])
        net(torch.ones(1, 2, 5))
    """)
    )
    assert "`net.factor`, a NumPy scalar" in finding.message
    assert "line 6: `int(np.prod(rates))`" in finding.fix


def test_a_break_in_a_stock_layer_is_at_the_line_that_calls_that_layer(shell):
    cell = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.BatchNorm1d(4, momentum={})
            def forward(self, x):
                x = x.sin()
                return self.norm(x).cos()
        net = Net()
        net(torch.rand(3, 4))
    """
    [finding] = warned(shell.jit(cell.format(None)))
    assert (finding.location.line, finding.cause.module) == (8, "net.norm")
    assert finding.culprit.file.endswith("batchnorm.py")
    assert "num_batches_tracked" in finding.culprit_source
    assert shell.jit(cell.format(0.1)).findings == []


def test_a_side_effect_names_the_operator_that_forbids_it(shell):
    cell = """
        from torch.utils.checkpoint import checkpoint
        seen = []
        def _block(x):
            seen.append(x.shape)
            return x.sin()
        def f(x):
            return checkpoint(_block, x * 2, use_reentrant=False).sum()
        f(torch.ones(2, requires_grad=True)).backward()
    """
    [finding] = warned(shell.jit(cell))
    assert "`seen`" in finding.message and "`checkpoint`" in finding.message
    setting = "skip_fwd_side_effects_in_bwd_under_checkpoint"
    if setting in finding.fix:
        with torch._dynamo.config.patch({setting: True}):
            assert shell.jit(cell).breaks == []
    else:
        assert not hasattr(torch._dynamo.config, setting)
