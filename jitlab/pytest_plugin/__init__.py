"""The pytest plugin. pytest imports this in every session, so it holds only the options."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("jitlab", "what torch.compile does in each test")
    group.addoption(
        "--jitlab-baseline",
        metavar="FILE",
        help="fail a test on a graph break or a recompile that FILE does not have for it, or if "
        "its code is no longer compiled",
    )
    group.addoption("--jitlab-update", action="store_true", help="write the baseline's file")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("jitlab_baseline"):
        from jitlab.pytest_plugin.gate import Gate

        config.pluginmanager.register(Gate(config), "jitlab-gate")
    elif config.getoption("jitlab_update"):
        raise pytest.UsageError("--jitlab-update writes a baseline: add --jitlab-baseline FILE.")
