"""The inspector where the extension is absent, and in Notebook 7."""

import json

from playwright.sync_api import expect

from .conftest import lacks_property

SET_UP = "%load_ext jitlab\nimport torch, jitlab\nx = torch.randn(4, 8)"
CELL = """
    %%jit --backend aot_eager
    def f(x):
        h = x.sin()
        return h.cos() if h.sum() > 100 else h

    f(x);
"""
ITEM = """
    %%jit --backend eager
    def scale(x, n):
        return x * n.item()

    for more in range(2):
        scale(x, torch.tensor(5 * 19753 + more))
"""


def assert_shows_a_value_that_it_does_not_store(lab, index):
    lab.run(index)
    expect(lab.inspector(index).get_by_text("from 98765 to 98766").first).to_be_attached()
    stored = json.dumps(lab.save().cells[index], ensure_ascii=False)
    assert "from … to …" in stored and "98765" not in stored


def test_the_widget_works_with_the_extension_disabled(start_lab):
    lab = start_lab(disabled=["jitlab"])
    lab.open(lab.write(SET_UP, CELL, "f(x.double());", "jitlab.inspect(f)", ITEM))
    lab.run(0, 1)
    inspector = lab.inspector(1)
    line = inspector.get_by_role("option", name="x.sin()")
    line.click()
    expect(inspector.locator(".box[aria-label=sin]")).to_have_attribute("data-mark", "related")
    expect(lab.page.locator(".jitlab-view, #jitlab-panel")).to_have_count(0)

    lab.run(2)
    expect(lab.inspector(1).locator(".facts")).to_contain_text("recompile")
    expect(line).to_have_attribute("data-mark", "selected")

    inspector.get_by_role("tab", name="Timing").click()
    inspector.get_by_label("Call to measure").fill("f(x)")
    inspector.get_by_role("button", name="Check").click()
    expect(inspector.get_by_role("region", name="Check")).to_contain_text("matches eager")

    inspector.get_by_role("button", name="Try a fix").click()
    expect(inspector.locator(".repair pre").first).to_contain_text("torch.cond(")
    expect(inspector.get_by_role("button", name="Apply")).to_have_count(0)

    lab.run(3)
    expect(lab.inspector(3).locator(".facts")).to_contain_text("recompile")
    assert lab.page.evaluate("Object.keys(jitlabViews).length") == 1
    assert_shows_a_value_that_it_does_not_store(lab, 4)


def test_notebook_7(start_lab):
    notebook = start_lab("notebook")
    notebook.open(notebook.write(SET_UP, CELL, ITEM))
    notebook.run(0, 1)
    expect(notebook.cell(1).locator(".jitlab-view .box[aria-label=sin]")).to_be_visible()
    expect(notebook.cell(1).locator(".jitlab-marker")).to_contain_text("h.sum() > 100")
    notebook.command("jitlab:open-inspector")
    expect(notebook.page.locator("#jp-right-stack jitlab-inspector h2")).to_have_text("f")
    expect(notebook.page.locator("#jitlab-panel")).to_contain_text("graph-break")

    assert_shows_a_value_that_it_does_not_store(notebook, 2)
    notebook.execute("jitlab.report(f).save('run.json')")
    notebook.save()
    notebook.page.goto(f"{notebook.server.url}edit/run.json")
    expect(notebook.page.locator(".jp-Document .box[aria-label=sin]")).to_be_visible()
    # Notebook 7.7 throws this as it starts, with jitlab disabled too.
    problems = notebook.page.problems
    problems[:] = [each for each in problems if not lacks_property(each, "schema")]
