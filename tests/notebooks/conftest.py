"""`test_NAME.py` gets `notebooks/NAME.ipynb` as its `lesson`, run once in a real kernel."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

import jitlab

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@dataclass
class Ran:
    text: str
    """All that the cell printed or displayed."""
    report: "jitlab.Report | None"
    """That of the latest `%%jit` cell, as it stood after this one."""

    @property
    def lines(self):
        return [" ".join(line.split()) for line in self.text.splitlines()]

    @property
    def alarms(self):
        findings = (each for each in self.report.findings if each.severity != "info")
        return sorted((each.code, each.location and each.location.line) for each in findings)

    def operations(self, stage, graph=0):
        nodes = self.report.graphs[graph].stages[stage].nodes
        calls = (node.target for node in nodes if node.op.startswith("call"))
        return [call.removeprefix("aten.").removeprefix("torch.").split(".")[0] for call in calls]


class Lesson:
    """A notebook's kernel, and what each of its cells gave, by cell id."""

    def __init__(self, client, folder):
        self.client, self.saved = client, folder / "report.json"
        self.has_report = False
        self.sources = {cell.id: cell.source for cell in client.nb.cells}
        self.solution = re.search(r"```\w+\n(.*?)\n```", self.sources["solution"], re.DOTALL)[1]
        code = [cell for cell in client.nb.cells if cell.cell_type == "code"]
        self.cells = {cell.id: self.run(cell.source) for cell in code}

    def __getitem__(self, cell):
        return self.cells[cell]

    def run(self, source):
        """Run one more cell. It must not raise, and jitlab must capture all of it."""
        outputs = self._execute(source)
        text = "".join(each.get("text") or f"{each.data.get('text/plain')}\n" for each in outputs)
        text = text.lstrip()  # A progress line that has been cleared.
        self.has_report |= source.startswith("%%jit")
        if not self.has_report:
            return Ran(text, None)
        self._execute(f"jitlab.report().save({str(self.saved)!r})", store_history=False)
        report = jitlab.load(self.saved)
        assert report.gaps == [], source
        return Ran(text, report)

    def hand_in(self, answer):
        """What the exercise's check says of an answer."""
        self.run(answer)
        return self.run(self.sources["check"]).text

    def edited(self, cell, old, new):
        source = self.solution if cell == "solution" else self.sources[cell]
        assert old in source
        return source.replace(old, new)

    def _execute(self, source, store_history=True):
        import nbformat

        cells = self.client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source))
        self.client.execute_cell(cells[-1], len(cells) - 1, store_history=store_history)
        return cells[-1].outputs


@pytest.fixture(scope="module")
def lesson(request, tmp_path_factory):
    nbclient = pytest.importorskip("nbclient")
    import nbformat

    name = request.path.stem.removeprefix("test_")
    folder = tmp_path_factory.mktemp(name)
    client = nbclient.NotebookClient(nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4))
    # OpenMP's threads spin while they wait, which is ruinous when other tests share the cores.
    env = {**os.environ, "IPYTHONDIR": str(folder), "OMP_WAIT_POLICY": "passive"}
    with client.setup_kernel(cwd=folder, env=env):
        yield Lesson(client, folder)
