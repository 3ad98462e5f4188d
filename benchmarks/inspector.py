"""How fast the inspector paints and answers, and how much it adds to a notebook.

    python benchmarks/inspector.py [--report saved.json]

The peer is the least that a browser could do: the same graphs and guards as plain `<pre>` text.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import nbformat
from markupsafe import escape
from nbclient import NotebookClient
from playwright.sync_api import Browser, sync_playwright

import jitlab
from jitlab.core.report import Report

SIZE = 3000
ROUNDS = 7
INSPECTORS = 20

PAINTED = """async selector => {
    const root = () => document.querySelector("jitlab-inspector")?.shadowRoot ?? document;
    while (!root().querySelector(selector)) await new Promise(requestAnimationFrame);
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now();
}"""
ANSWERED = """async element => {
    const start = performance.now();
    element.dispatchEvent(new MouseEvent("click", {bubbles: true}));
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    if (element.dataset.mark !== "selected") throw new Error("It was not selected.");
    return performance.now() - start;
}"""
SMALL_CELL = """%%jit
def step{index}(x, w):
    h = torch.nn.functional.gelu(x @ w)
    h = h.softmax(-1)
    return h.square().mean()

step{index}(torch.randn(32, 64), torch.randn(64, 64, requires_grad=True)).backward()"""


def large_report() -> Report:
    """A real model whose Dynamo graph has over `SIZE` nodes, and as many guards."""
    import torch

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.fc = torch.nn.Linear(8, 8)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            h = self.fc(x)
            h = h.sin() * h.cos()
            h = (h - h.mean()).tanh()
            return x + h

    groups = (torch.nn.Sequential(*(Block() for _ in range(10))) for _ in range(SIZE // 100))
    model = jitlab.jit(torch.nn.Sequential(*groups), backend="aot_eager")
    model(torch.ones(4, 8))
    report: Report = jitlab.report(model)
    return report


def paint_ms(browser: Browser, path: Path, selector: str) -> float:
    """From the start of navigation, in a new browser context: nothing is cached."""
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(path.as_uri(), wait_until="commit")
        return float(page.evaluate(PAINTED, selector))


def time_view(report: Report, folder: Path) -> None:
    graph = report.graphs[0]
    nodes = {name: len(stage.nodes) for name, stage in graph.stages.items()}
    print(f"{len(graph.guards)} guards; nodes: {nodes}")
    inspector, plain = folder / "inspector.html", folder / "plain.html"
    report.save(inspector)
    texts = [stage.code for stage in graph.stages.values()] + [g.code for g in graph.guards]
    plain.write_text("".join(f"<pre>{escape(text)}</pre>" for text in texts) + "<hr>")

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        pairs = [
            (paint_ms(browser, inspector, ".box, .nodes"), paint_ms(browser, plain, "hr"))
            for _ in range(ROUNDS)
        ]
        ours, peer = map(statistics.median, zip(*pairs, strict=True))
        print(f"paint: {ours:.0f} ms, {ours / peer:.2f}x plain text ({peer:.0f} ms)")

        page = browser.new_page()
        page.goto(inspector.as_uri())
        page.get_by_role("button", name="List").click()
        page.get_by_role("listbox", name="Nodes").evaluate("list => list.scrollTo(0, 30000)")
        for name, tab, form, rows in (
            ("node", "Pipeline", "List", ".nodes .row"),
            ("line", "Pipeline", "Diagram", ".source .row:has(.graph-chip)"),
            ("guard", "Guards", "Guards", ".guard-list .pickable"),
        ):
            page.get_by_role("tab", name=tab).click()
            page.get_by_role("button", name=form, exact=True).click()
            page.locator("[aria-busy]").wait_for(state="detached")
            found = page.locator(rows)
            times = [found.nth(i % found.count()).evaluate(ANSWERED) for i in range(2 * ROUNDS)]
            print(f"select a {name}: {statistics.median(times):.0f} ms, at most {max(times):.0f}")


def weigh_notebook() -> None:
    sources = ["%load_ext jitlab\nimport torch"]
    sources += [SMALL_CELL.format(index=index) for index in range(INSPECTORS)]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    empty = len(nbformat.writes(notebook))
    NotebookClient(notebook).execute()
    with_state = len(nbformat.writes(notebook)) - empty
    widgets = notebook.metadata.pop("widgets")["application/vnd.jupyter.widget-state+json"]
    bundles = [each for each in widgets["state"].values() if each.get("buffers")]
    outputs = len(nbformat.writes(notebook)) - empty
    print(f"{INSPECTORS} small inspectors add {outputs / 1e6:.2f} MB to a notebook,")
    print(f"or {with_state / 1e6:.2f} MB with widget state; copies of the view: {len(bundles)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, help="time this report only, and weigh nothing")
    saved = parser.parse_args().report
    with tempfile.TemporaryDirectory() as folder:
        time_view(jitlab.load(saved) if saved else large_report(), Path(folder))
    if not saved:
        weigh_notebook()


if __name__ == "__main__":
    main()
