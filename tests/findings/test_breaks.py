import logging

import pytest
import torch

import jitlab


def brief(report):
    return [(f.code, f.severity, f.location.line) for f in report.findings]


@pytest.mark.parametrize(
    ("line", "says", "fixed", "advice"),
    [
        (
            "x = x / 2 if x.max() > 1 else x",
            "branches on",
            "x = torch.where(x.max() > 1, x / 2, x)",
            "torch.where",
        ),
        ("print('step')", "prints or logs", "pass", "Move it out"),
        ("x = x * len(x.tolist())", "Python value", "x = x * len(x)", "Keep it a tensor"),
        (
            "x = x[x > 0].sum()",
            "shape depends on data",
            "x = torch.where(x > 0, x, 0).sum()",
            "torch.where",
        ),
        (
            "x = x * os.getpid()",
            "`getpid`, which Dynamo does not trace",
            "x = x * pid",
            "Move the call out",
        ),
    ],
)
def test_a_break_is_explained_and_its_fix_removes_it(shell, line, says, fixed, advice):
    shell.run("import os\npid = os.getpid()")
    cell = "def f(x):\n    x = x.sin()\n    {}\n    return x + 1\nf(torch.ones(3))"
    report = shell.jit(cell.format(line))
    assert brief(report) == [("graph-break", "warning", 4)]
    assert says in report.findings[0].message and advice in report.findings[0].fix
    assert shell.jit(cell.format(fixed)).findings == []


def test_an_untraced_local_function_has_its_own_name(shell):
    shell.run("plan = torch.profiler.schedule(wait=1, warmup=1, active=1)")
    report = shell.jit("def f(x):\n    plan(1)\n    return x.cos()\nf(torch.ones(3))")
    assert "calls `schedule_fn`, which" in report.findings[0].message


def test_a_misspelt_tensor_method_is_called_that(shell):
    shell.run("%%jit --backend eager\ndef f(x):\n    return x.sin().reshpe(2)\nf(torch.ones(2))")
    assert "Check its spelling." in [finding.fix for finding in jitlab.report().findings]


def test_a_break_deep_in_helpers_is_one_finding(shell):
    report = shell.jit("""
        def _clip(h):
            top = h.amax()
            if top > 1:
                h = h / top
            return h - 1
        def _layer(h):
            return _clip(h * 4).tanh()
        def model(x):
            return _layer(x.exp()).mean()
        model(torch.zeros(2))
    """)
    assert brief(report) == [("graph-break", "warning", 4)]
    assert [frame.line for frame in report.breaks[0].stack] == [11, 10, 8, 4]
    assert len(report.graphs) == 6
    assert {graph.function for graph in report.graphs} == {"model", "_layer", "_clip"}


def test_a_break_inside_a_library_is_at_the_users_line(shell, tmp_path, monkeypatch):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "vendored.py").write_text(
        "def norm(x):\n    y = x * 2\n    return y if y.any() else x\n"
    )
    monkeypatch.syspath_prepend(library)
    report = shell.jit("""
        import vendored
        def f(x):
            return vendored.norm(x + 1) + 1
        f(torch.ones(2))
    """)
    assert brief(report) == [("graph-break", "warning", 4)]
    assert "calls `norm` (vendored.py:3), which branches" in report.findings[0].message


def test_a_library_that_logs_gets_a_fix_that_needs_no_edit(shell, tmp_path, monkeypatch):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "chatty.py").write_text(
        "import logging\nlog = logging.getLogger('chatty')\n"
        "def halve(x):\n    log.info('halving')\n    return x / 2\n"
    )
    monkeypatch.syspath_prepend(library)
    cell = "import chatty\ndef f(x):\n    return chatty.halve(x + 1) + 1\nf(torch.ones(2))"
    [finding] = shell.jit(cell).findings
    assert "calls `halve` (chatty.py:4), which logs a message" in finding.message
    assert "`logging.Logger.info` to `torch._dynamo.config.ignore_logging_functions`" in finding.fix
    with torch._dynamo.config.patch(ignore_logging_functions={logging.Logger.info}):
        codes = [finding.code for finding in shell.jit(cell).findings]
    # With this setting, torch 2.11 compiles and then fails to log the compile.
    assert codes == (["capture-incomplete"] if torch.__version__ < "2.12" else [])


def test_a_compile_that_torch_fails_to_log_is_a_gap(shell, monkeypatch):
    monkeypatch.setattr("torch._dynamo.utils._get_dynamo_config_for_logging", lambda: 1 / 0)
    [finding] = shell.jit("def f(x):\n    return x + 1\nf(torch.ones(2))").findings
    assert finding.code == "capture-incomplete"
    assert "torch failed to log (ZeroDivisionError" in finding.message


def test_a_break_in_a_custom_backward_is_at_its_line(shell):
    report = shell.jit("""
        class Loud(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2
            @staticmethod
            def backward(ctx, grad):
                print("backward")
                return grad * 2
        def f(x):
            return Loud.apply(x + 1).sum()
        f(torch.ones(2, requires_grad=True))
    """)
    assert [found.location.line for found in report.breaks] == [8]
    assert report.findings[0].message.startswith('`print("backward")` prints or logs')


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_the_breaks_of_a_training_step_are_on_purpose(shell, optimizer):
    report = shell.jit(f"""
        net = nn.Linear(2, 1)
        optimizer = torch.optim.{optimizer}(net.parameters())
        def step(x):
            optimizer.zero_grad()
            loss = net(x).sum()
            loss.backward()
            optimizer.step()
            return loss
        for _ in range(3):
            step(torch.ones(2))
    """)
    assert brief(report) == [("graph-break", "info", line) for line in (5, 7, 8)]
    assert all("on purpose" in finding.message for finding in report.findings)


def test_a_break_that_the_code_asks_for_is_no_warning(shell):
    report = shell.jit(
        "def f(x):\n    torch._dynamo.graph_break()\n    return x + 1\nf(torch.ones(1))"
    )
    assert brief(report) == [("graph-break", "info", 3)]


LOOP = """
    def halve(x):
        for _ in range(5):
            x = x / 2
            if x.max() < 1:
                break
        return x
    halve(torch.ones(2) * 9)
"""


def test_a_break_in_a_loop_skips_the_whole_function(shell):
    for _ in range(2):
        report = shell.jit(LOOP)
        assert brief(report) == [("graph-break", "warning", 5), ("not-compiled", "warning", 2)]
    assert "All of `halve` runs eagerly" in report.findings[1].message
    assert (report.graphs, report.targets[0].status) == ([], "not-compiled")
    assert (report.eager[0].location.line, report.eager[0].last_line) == (2, 7)
    fixed = (
        "def halve(x):\n    return x / 2\nx = torch.ones(2)\nwhile x.max() >= 1:\n    x = halve(x)"
    )
    assert shell.jit(fixed).findings == []


def test_the_rest_of_a_function_that_is_not_resumed_is_marked(shell):
    report = shell.jit("""
        def f(x):
            y = x.sin() + 1
            a, b = y.unique_consecutive(return_counts=True)
            import this_is_not_a_module
            return y
        try:
            f(torch.ones(2))
        except ImportError:
            pass
    """)
    assert report.eager and "not-compiled" in [finding.code for finding in report.findings]


def test_a_break_under_a_stock_container_leaves_its_layers_eager(shell):
    report = shell.jit("""
        class Noisy(nn.Module):
            def forward(self, x):
                print(end="")
                return x + 1
        net = nn.Sequential(nn.Linear(2, 2), Noisy())
        net(torch.ones(2))
    """)
    assert brief(report) == [("graph-break", "warning", 4), ("not-compiled", "warning", 7)]


def test_a_target_with_no_tensor_work_is_no_warning(shell):
    report = shell.jit("""
        def label(n):
            return f"step {n}"
        def batches():
            yield torch.ones(2)
        label(1), list(batches())
    """)
    assert brief(report) == [("not-compiled", "info", 2), ("not-compiled", "info", 4)]


def test_a_check_that_raises_is_pointed_to_assert_async(shell):
    cell = "def f(x):\n    {}\n    return x + 1\nf(torch.ones(2))"
    (finding,) = shell.jit(cell.format("if x.isnan().any():\n        raise ValueError")).findings
    assert "torch._assert_async" in finding.fix
    assert shell.jit(cell.format("torch._assert_async(~x.isnan().any(), 'NaN')")).findings == []


def test_a_cell_with_a_break_in_a_while_loop_can_be_run_again(shell):
    cell = (
        "def f(x):\n    while x.max() > 1:\n        x = x / 2\n    return x\nf(torch.ones(2) * 9)"
    )
    assert [len(shell.jit(cell).breaks) > 0 for _ in range(3)] == [True] * 3
