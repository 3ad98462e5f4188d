"""Holds each test to its part of a baseline, or gathers those parts and writes the file."""

import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from jitlab.core import baseline
from jitlab.core.errors import JitlabError
from jitlab.core.report import Report
from jitlab.widgets.findings import findings_text, openable
from jitlab.widgets.units import count

if TYPE_CHECKING:
    from jitlab.pytest_plugin.recording import FreshRecording

_SENT = "jitlab_entries"
"""The attribute of a test's report in which its id and entries reach xdist's controller."""


class Gate:
    def __init__(self, config: pytest.Config) -> None:
        start = config.invocation_params.dir
        self._name, self._updates = config.option.jitlab_baseline, config.option.jitlab_update
        self._file = start / Path(self._name).expanduser()
        # With no configuration file, pytest's own root depends on whether the baseline exists.
        self._root = config.inipath.parent if config.inipath else start
        try:
            self._baseline = baseline.read(self._file)
        except JitlabError as error:
            raise pytest.UsageError(str(error)) from None
        if self._baseline.tests is None and not self._updates:
            raise pytest.UsageError(
                f"There is no baseline of tests in {self._name}. --jitlab-update writes one."
            )
        self._known = self._baseline.tests or {}
        self._passed: dict[str, baseline.Entries] = {}
        self._recording: FreshRecording | None = None
        self._has_returned = False
        """The test is over. Its subtests have reports too, which come before that."""
        self._summary: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        from jitlab.pytest_plugin.recording import FreshRecording

        self._recording, self._has_returned = FreshRecording(), False
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        """Which test sets up a shared fixture is chance, so its compiles belong to none."""
        if fixturedef.scope == "function" or self._recording is None:
            return (yield)
        with self._recording.left_out():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield
        self._has_returned = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        if self._recording:
            self._recording.close()
        self._recording = None
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        if outcome.when == "call" and outcome.passed and self._has_returned and self._recording:
            self._judge(self._id_of(item), self._recording.report(), outcome)
        return outcome

    def _id_of(self, item: pytest.Item) -> str:
        file = Path(os.path.relpath(item.path, self._root)).as_posix()
        # Under `--dist loadgroup`, xdist adds the group to an id, so the names are used.
        within = (node.name for node in item.listchain()[:-1] if isinstance(node, pytest.Class))
        return "::".join([file, *within, item.name])

    def _judge(self, test: str, report: Report, outcome: pytest.TestReport) -> None:
        if self._updates:
            found, heading = baseline.doubts([report]), f"{test} cannot have a baseline."
        else:
            found = baseline.news(self._known.get(test, {}), [report])
            heading = f"{test} has {count(len(found), 'finding')} that {self._name} lacks."
        if found:
            # The test itself has passed, so its output would only bury the findings.
            outcome.outcome, outcome.sections = "failed", []
            outcome.longrepr = f"jitlab: {heading}\n{findings_text(found, openable)}"
        else:
            setattr(outcome, _SENT, [test, baseline.entries_of([report])])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if sent := getattr(report, _SENT, None):
            self._passed[sent[0]] = sent[1]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput"):
            return
        if not self._updates:
            self._summary = self._outdated()
            return
        try:
            self._summary = [self._write()]
        except JitlabError as error:
            self._summary, session.exitstatus = [str(error)], pytest.ExitCode.USAGE_ERROR

    def _write(self) -> str:
        """A test that did not run, or did not pass, keeps its entries while its file exists."""
        self._baseline.tests = {
            test: entries
            for test, entries in (self._known | self._passed).items()
            if entries and (self._root / test.partition("::")[0]).exists()
        }
        self._baseline.save(self._file)
        return f"wrote {self._name}, with {count(len(self._baseline.tests), 'test')}."

    def _outdated(self) -> list[str]:
        passed = self._passed.items()
        absent = sum(bool(entries) and test not in self._known for test, entries in passed)
        gone = sum(baseline.gone(self._known.get(test, {}), entries) for test, entries in passed)
        facts = [f"lacks {count(absent, 'test')} with compiled code"] if absent else []
        facts += [f"has {count(gone, 'problem')} that this run lacks"] if gone else []
        return [f"{self._name} {fact}. --jitlab-update renews it." for fact in facts]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._summary:
            terminalreporter.write_line(f"jitlab: {line}")
