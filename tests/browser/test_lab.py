"""The extension in a real JupyterLab. One server and one kernel serve all of these."""

import gzip
import json
import re

import pytest
from playwright.sync_api import expect

MIME_TYPE = "application/vnd.jitlab.report+json"
SET_UP = """
    %load_ext jitlab
    import torch, torch._functorch.config, jitlab
    # From a warm cache, backward's kernels would be there before any `.backward()`.
    torch._functorch.config.enable_autograd_cache = False
    x = torch.randn(4, 8)
"""
BREAKS = """
    %%jit --backend aot_eager
    def {name}(x):
        h = x.sin()
        if h.sum() > 100:
            h = h * 2
        return h.cos()

    {name}(x);
"""
STEP = """
    %%jit
    def step(x, w):
        h = torch.tanh(x @ w)
        return h.square().sum()

    w = torch.randn(8, 8, requires_grad=True)
    loss = step(x, w)
"""


@pytest.fixture(scope="module")
def running(start_lab):
    lab = start_lab()
    lab.open(lab.write(SET_UP))
    lab.run(0)
    lab.page.on("dialog", lambda dialog: dialog.accept())
    return lab


@pytest.fixture
def lab(running):
    yield running
    problems = list(running.page.problems)
    running.page.problems.clear()
    assert problems == []


def source_line(inspector, text):
    return inspector.get_by_role("listbox", name="Source lines").get_by_role("option", name=text)


def show_tab(inspector, name):
    inspector.get_by_role("tab", name=name).click()
    return inspector.get_by_role("tabpanel")


def dock_tab(lab, name):
    return lab.page.locator(".lm-DockPanel .lm-TabBar-tab").filter(
        has=lab.page.get_by_text(name, exact=True)
    )


def in_front(lab):
    """The inspector that fills the tab in front."""
    return lab.page.locator(".jp-MainAreaWidget > .jitlab-view jitlab-inspector:visible")


def enabled_commands(lab):
    names = ["jitlab:toggle-jit", "jitlab:open-inspector"]
    return lab.page.evaluate(
        "all => all.filter(name => jupyterapp.commands.isEnabled(name))", names
    )


def expect_cursor(lab, index, line):
    cursor = "panel.content.activeCell.editor?.getCursorPosition().line + 1"
    lab.page.wait_for_function(
        f"panel.isVisible && panel.content.activeCellIndex === {index} && {cursor} === {line}"
    )


def close_other_tabs(lab):
    others = "[...jupyterapp.shell.widgets('main')].filter(each => each !== panel)"
    lab.page.evaluate(f"{others}.forEach(each => each.dispose())")


def test_backward_and_a_recompile_update_it_in_place_and_keep_the_selection(lab):
    index = lab.execute(STEP)
    inspector = lab.inspector(index)
    source_line(inspector, "torch.tanh").click()
    expect(inspector.locator(".box[aria-label=tanh]")).to_have_attribute("data-mark", "related")
    expect(inspector.get_by_label("Kernel code")).to_contain_text("tanh")
    expect(inspector).to_contain_text("generated at the first .backward()")

    lab.execute("loss.backward()")
    inspector = lab.inspector(index)
    expect(inspector.locator(".chip[data-mark]", has_text="tanh_backward")).to_have_count(1)

    lab.execute("with torch.no_grad():\n    step(x, w)")
    inspector = lab.inspector(index)
    expect(inspector.locator(".facts")).to_contain_text("1 recompile")
    expect(source_line(inspector, "torch.tanh")).to_have_attribute("data-mark", "selected")
    output = lab.save().cells[index].outputs[-1]
    assert "1 recompile" in output.data[MIME_TYPE]["facts"]
    assert "1 recompile" in output.data["text/html"]


def test_each_tab_and_the_buttons_that_need_a_kernel(lab):
    index = lab.execute(STEP)
    inspector = lab.inspector(index)
    expect(show_tab(inspector, "Guards")).to_contain_text("float32 tensor of shape [4, 8]")
    expect(show_tab(inspector, "Hooks")).to_contain_text("register_forward_hook")
    expect(show_tab(inspector, "Backward").locator(".saved")).to_contain_text("f32[4, 8]")

    timing = show_tab(inspector, "Timing")
    timing.get_by_label("Call to measure").fill("step(missing, w)")
    timing.get_by_role("button", name="Profile").click()
    expect(timing.get_by_role("alert")).to_contain_text("name 'missing' is not defined")
    timing.get_by_label("Call to measure").fill("step(x, w)")
    for button in ("Profile", "Benchmark"):
        timing.get_by_role("button", name=button).click()
        result = timing.get_by_role("region", name=button)
        chart_or_reason = result.locator(".chart .trace").or_(result.get_by_text("too busy"))
        expect(chart_or_reason.first).to_be_attached()
    expect(timing.get_by_role("alert")).to_have_count(0)

    kernels = show_tab(inspector, "Kernels")
    row = kernels.get_by_role("option", name=re.compile("cpp_fused")).first
    expect(row).to_contain_text(re.compile(r"\d [nµm]s"))
    row.click()
    name = row.locator(".mono").text_content()
    kernels.get_by_role("button", name="Edit").click()
    expect(lab.cell(index + 1)).to_contain_text("%%jit_kernel")
    first, code = lab.cells()[index + 1]["source"].split("\n", 1)
    assert first == f"%%jit_kernel step {name}"
    assert 'extern "C"' in code


def test_the_timing_tab_shows_each_result_the_newest_first(lab):
    index = lab.execute("%%jit --backend eager\ndef twice(v):\n    return v * 2\nv = torch.ones(3)")
    timing = show_tab(lab.inspector(index), "Timing")
    for call, button in ("twice(v).sum()", "Check"), ("--backend eager torch.neg(v)", "Benchmark"):
        timing.get_by_label("Call to measure").fill(call)
        timing.get_by_role("button", name=button).click()
        expect(timing.get_by_role("region", name=button)).to_be_visible()
    expect(timing.locator(".result[aria-label]")).to_contain_text(
        ["Call: torch.neg(v), with args[0]: float32[3]", "Call: twice(v).sum(), with v: float32[3]"]
    )
    expect(timing).not_to_contain_text("No run times yet")


def test_the_timing_tab_tells_what_tune_is_doing(lab):
    lab.execute("""
        import time
        def slowly(graph, inputs):
            time.sleep(3)
            return graph
    """)
    index = lab.execute("%%jit --backend slowly\ndef half(v):\n    return v / 2\nv = torch.ones(3)")
    timing = show_tab(lab.inspector(index), "Timing")
    timing.get_by_label("Call to measure").fill("--budget 0.001 half(v)")
    timing.get_by_role("button", name="Tune").click()
    expect(timing.get_by_role("status")).to_contain_text("Trying default")
    expect(timing.get_by_role("region", name="Tuning")).to_contain_text("%%jit half")
    expect(timing.get_by_role("status")).to_have_count(0)


def test_a_waiting_inspector_fills_in(lab):
    index = lab.execute("%%jit --backend aot_eager\ndef later(x):\n    return x.exp()")
    expect(lab.inspector(index)).to_contain_text("Waiting for a call")
    lab.execute("later(x);")
    expect(lab.inspector(index).locator(".box[aria-label=exp]")).to_be_visible()


def test_a_finding_is_marked_in_the_editor_until_the_cell_is_edited(lab):
    index = lab.execute(BREAKS.format(name="marked"))
    cell = lab.cell(index)
    marker = cell.locator(".jitlab-marker")
    expect(marker).to_have_text("    if h.sum() > 100:")
    marker.get_by_text("100").hover()
    expect(lab.page.locator(".jitlab-tooltip")).to_contain_text("Fix")

    cell.locator(".finding .place").click()
    cursor = "panel.content.activeCell.editor.getCursorPosition()"
    lab.page.wait_for_function(f"{cursor}.line === 3 && panel.content.activeCell.editor.hasFocus()")
    lab.page.keyboard.press("Control+End")
    lab.page.keyboard.type(" # edited")
    expect(marker).to_have_count(0)
    lab.execute("marked(x.double());")
    expect(lab.inspector(index).locator(".facts")).to_contain_text("recompile")
    expect(marker).to_have_count(0)
    lab.run(index)
    expect(lab.cell(index).locator(".jitlab-marker")).to_have_count(1)


def test_keys_in_the_inspector_are_not_notebook_commands(lab):
    index = lab.execute(BREAKS.format(name="typed"))
    inspector = lab.inspector(index)
    source_line(inspector, "x.sin()").click()
    lab.page.keyboard.type("ddx")
    lab.page.keyboard.press("ArrowDown")
    expect(source_line(inspector, "h.sum()")).to_have_attribute("data-mark", "selected")
    inspector.get_by_label("Find a node").click()
    lab.page.keyboard.type("add")
    expect(inspector.get_by_label("Find a node")).to_have_value("add")
    assert len(lab.cells()) == index + 1


def test_the_side_panel_lists_targets_and_leads_to_findings(lab):
    index = lab.execute(BREAKS.format(name="listed"))
    lab.select(0)
    lab.page.evaluate("jupyterapp.shell.activateById('jitlab-panel')")
    entry = lab.page.locator("#jitlab-panel").get_by_role("region", name="listed")
    expect(entry).to_contain_text("compiled")
    entry.get_by_role("button", name="graph-break").click()
    lab.page.wait_for_function(f"panel.content.activeCellIndex === {index}")
    lab.page.wait_for_function("panel.content.activeCell.editor.getCursorPosition().line === 3")
    lab.page.evaluate("jupyterapp.shell.collapseRight()")


def test_palette_commands(lab):
    source = "def toggled(x):\n    return x + 1"
    index = lab.add(source)
    lab.select(index)
    lab.command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill("toggle %%jit")
    lab.page.locator(".lm-CommandPalette-item", has_text="Toggle %%jit").click()
    assert lab.cells()[index]["source"] == f"%%jit\n{source}"
    lab.run(index)

    lab.command("jitlab:open-inspector")
    tab = lab.page.locator(".jp-MainAreaWidget > .jitlab-view jitlab-inspector")
    expect(tab.locator("h2")).to_have_text("toggled")
    expect(tab.locator(".live")).to_be_visible()
    lab.command("application:close")

    lab.select(index)
    lab.command("jitlab:toggle-jit")
    assert lab.cells()[index]["source"] == source


def test_toggle_keeps_its_options_and_goes_below_other_magics(lab):
    def toggled(index):
        lab.select(index)
        lab.command("jitlab:toggle-jit")
        return lab.cells()[index]["source"]

    body, line = (
        "def timed(x):\n    return x + 1\ntimed(x);",
        "%%jit timed --backend eager  # why\n",
    )
    for above in ("", "%%capture out\n\n%%prun -q\n", "%%time\n"):
        index = lab.add(above + line + body)
        assert toggled(index) == above + body
        assert toggled(index) == above + line + body
    lab.run(index)
    expect(lab.inspector(index).locator(".facts")).to_contain_text("eager")
    expect(lab.cell(index)).to_contain_text("Wall time")

    toggled(index)
    lab.command("notebook:move-cell-up")
    assert lab.save().cells[index - 1].metadata.jitlab_options == line[5:-1]
    assert toggled(index - 1) == f"%%time\n{line}{body}"
    assert "jitlab_options" not in lab.cells()[index - 1]["metadata"]

    assert toggled(lab.add("%%time")) == "%%time\n%%jit\n"
    for source in ("%%bash\nls", "%%time\n%%writefile a.py\nx", "%%jit_bench\nx + 1"):
        assert toggled(lab.add(source)) == source
        assert "jitlab:toggle-jit" not in enabled_commands(lab)


def test_a_duplicated_cell_has_its_own_links_and_tab(lab):
    original = lab.execute(BREAKS.format(name="twin").replace("def", "!true \\\n      a\n    def"))
    copy = original + 1
    lab.command("notebook:duplicate-below")
    for index in (copy, original):
        expect(lab.cell(index).locator(".jitlab-marker")).to_have_text("    if h.sum() > 100:")
        lab.inspector(index).locator(".finding .place").click()
        expect_cursor(lab, index, 6)

    lab.inspector(copy).get_by_label("Open in its own tab").click()
    in_front(lab).locator(".finding .place").click()
    expect_cursor(lab, copy, 6)
    # The kernel gives both cells one file name, since their text is the same.
    lab.run(copy)
    lab.inspector(original).locator(".finding .place").click()
    expect_cursor(lab, original, 6)

    lab.command("jitlab:open-inspector")
    expect(dock_tab(lab, "twin")).to_have_count(2)
    source = lab.cells()[copy]["source"].replace("twin", "other_twin")
    lab.page.evaluate(f"text => panel.model.cells.get({copy}).sharedModel.setSource(text)", source)
    lab.run(copy)
    lab.command("jitlab:open-inspector")
    expect(in_front(lab).locator("h2")).to_have_text("other_twin")
    expect(dock_tab(lab, "other_twin")).to_have_count(1)
    expect(dock_tab(lab, "twin")).to_have_count(1)
    close_other_tabs(lab)


def test_a_jump_that_ends_late_leaves_the_cell_that_was_chosen_since(lab):
    index = lab.execute(BREAKS.format(name="slowly"))
    other = lab.add("chosen = 1")
    place = lab.inspector(index).locator(".finding .place")
    lab.page.evaluate("""() => {
        const ended = new Promise((done) => (window.endScroll = done))
        panel.content.scrollToItem = () => ended
    }""")
    place.click()
    lab.page.evaluate("delete panel.content.scrollToItem")
    lab.select(other)
    lab.page.evaluate("endScroll(); new Promise((done) => setTimeout(done, 200))")
    assert lab.page.evaluate("panel.content.activeCellIndex") == other


def test_the_side_panel_and_the_commands_follow_what_is_in_front(lab):
    index = lab.execute(BREAKS.format(name="fronted"))
    lab.command("jitlab:open-inspector")
    other = lab.write("hidden = 1")
    lab.open_with_no_kernel(other.name)
    lab.page.evaluate("jupyterapp.shell.activateById('jitlab-panel')")
    side = lab.page.locator("#jitlab-panel")
    expect(side).to_contain_text(f"Compiled in {other.name}")
    lab.page.evaluate("(window.other = jupyterapp.shell.currentWidget).revealed")
    assert enabled_commands(lab) == ["jitlab:toggle-jit"]

    before = lab.cells()
    dock_tab(lab, "fronted").click()
    expect(side).to_contain_text(f"Compiled in {lab.path.name}")
    assert enabled_commands(lab) == []
    lab.command("jitlab:toggle-jit")
    assert lab.page.evaluate("other.model.toJSON().cells[0].source") == "hidden = 1"
    assert lab.cells() == before
    side.get_by_role("region", name="fronted").get_by_role("button", name="graph-break").click()
    expect_cursor(lab, index, 4)

    lab.command("launcher:create")
    expect(side).to_contain_text("Bring a notebook to the front")
    assert enabled_commands(lab) == []
    lab.page.evaluate("jupyterapp.shell.collapseRight()")
    close_other_tabs(lab)
    # ipywidgets' own extension throws on any notebook that is opened with no kernel.
    lab.page.problems[:] = [each for each in lab.page.problems if "jupyterlab-manager" not in each]


def test_a_jit_cell_keeps_pythons_colours_and_completion(lab):
    source = "def coloured(argument):\n    return 2 * argum"
    drawn = []
    for text in (source, f"%%jit --backend aot_eager\n{source}"):
        lines = lab.cell(lab.add(text)).locator(".cm-line").filter(has_not_text="%%")
        expect(lines.locator("span", has_text="def")).to_be_visible()
        drawn.append([line.inner_html() for line in lines.all()])
    assert drawn[0] == drawn[1]
    lines.last.click()
    lab.page.keyboard.press("End")
    lab.page.keyboard.press("Tab")
    offered = lab.page.locator(".jp-Completer").or_(lines.last)
    expect(offered.filter(has_text="argument").first).to_be_visible()
    lab.page.keyboard.press("Escape")


def test_markup_in_a_string_stays_text(lab):
    markup = "<img src=x onerror=window.injected=1>"
    index = lab.execute(f"""
        %%jit --backend aot_eager
        def named(x, name):
            return x + 1 if name == "{markup}" else x - 1

        named(x, "{markup}"), named(x, "</script><b>$a$");
    """)
    inspector = lab.inspector(index)
    expect(source_line(inspector, "return")).to_contain_text(markup)
    expect(show_tab(inspector, "Guards").get_by_role("listbox")).to_contain_text(markup)
    expect(inspector.locator(".timeline")).to_contain_text("</script><b>$a$")
    expect(lab.page.locator("img[src=x]")).to_have_count(0)
    assert lab.page.evaluate("window.injected") is None


def test_it_follows_the_theme(lab):
    inspector = lab.inspector(lab.execute(BREAKS.format(name="themed"))).locator(".inspector")
    for theme in ("Dark", "Light"):
        lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(inspector).to_have_attribute("data-theme", theme.lower())
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)


def test_a_damaged_output_still_shows_its_summary(lab):
    output = {MIME_TYPE: {"title": "torn", "facts": ["2 graphs"], "packed": "H4sI"}}
    inspector = lab.inspector(lab.execute(f"display({output}, raw=True)"))
    expect(inspector).to_contain_text("2 graphs")
    expect(inspector).to_contain_text("damaged")


@pytest.mark.slow
def test_a_triton_preview_opens_on_its_kernel(lab):
    pytest.importorskip("triton")
    lab.execute("%%jit --backend aot_eager\ndef previewed(x):\n    return x.sin()\npreviewed(x);")
    inspector = lab.inspector(lab.execute("%jit_triton previewed"))
    expect(inspector.get_by_role("option", name="preview sm_", selected=True)).to_be_visible()
    inspector.get_by_role("combobox", name="Code form").select_option("ptx")
    expect(inspector.get_by_role("listbox", name="Kernel code")).to_contain_text(".target sm_")


def test_the_file_browser_opens_a_saved_report(lab):
    lab.execute(BREAKS.format(name="saved"))
    lab.execute("jitlab.report(saved).save('run.json')")
    root = lab.server.root
    newer = json.loads((root / "run.json").read_text()) | {"version": 99}
    (root / "newer.json").write_text(json.dumps(newer))
    (root / "other.json").write_text('{"about": "jitlab-report"}')
    packed = gzip.compress((root / "run.json").read_bytes())
    (root / "whole.json.gz").write_bytes(packed)
    (root / "cut.json.gz").write_bytes(packed[:-99])
    lab.command("filebrowser:refresh")
    shown = {
        "whole.json.gz": ".box[aria-label=sin]",
        "cut.json.gz": "text=not a whole jitlab report",
        "run.json": ".box[aria-label=sin]",
        "newer.json": "text=format version 99",
        "other.json": ".jp-RenderedJSON",
    }
    for name, selector in shown.items():
        # In Firefox, Playwright's double click only selects the file.
        lab.page.locator(".jp-DirListing-item", has_text=name).click()
        lab.command("filebrowser:open")
        expect(
            lab.page.locator(".jp-Document:not(.jp-NotebookPanel)").locator(selector)
        ).to_be_visible()
        tab = lab.page.locator(".lm-DockPanel .lm-TabBar-tab", has_text=name)
        expect(tab).to_have_count(1)
        tab.locator(".lm-TabBar-tabCloseIcon").click()


def test_tabs_follow_their_files_and_come_back_after_a_reload(lab):
    page, root = lab.page, lab.server.root
    index = lab.execute(BREAKS.format(name="followed"))
    lab.command("jitlab:open-inspector")
    lab.execute("""
        %jit_profile followed(x)
        for name in ("charts.json", "charts.json.gz", "raw.json"):
            jitlab.report(followed).save(name)
    """)
    for name in ("charts.json", "charts.json.gz"):
        lab.command("docmanager:open", path=name)
        report = page.get_by_role("tabpanel", name=name, exact=True).locator("jitlab-inspector")
        expect(show_tab(report, "Timing").locator(".chart .trace").first).to_be_attached()

    renames = {"charts.json.gz": "moved.json.gz", lab.path.name: "renamed.ipynb"}
    for names in renames.items():
        page.evaluate("names => jupyterapp.serviceManager.contents.rename(...names)", names)
    lab.path = root / "renamed.ipynb"
    expect(dock_tab(lab, "followed")).to_have_attribute("title", re.compile("in renamed.ipynb"))
    changed = json.loads((root / "charts.json").read_text()) | {"title": "changed"}
    (root / "moved.json.gz").write_bytes(b"")
    expect(in_front(lab)).to_contain_text("not a whole jitlab report")
    (root / "moved.json.gz").write_bytes(gzip.compress(json.dumps(changed).encode()))
    expect(in_front(lab).locator("h2")).to_have_text("changed")
    expect(in_front(lab).get_by_role("tab", selected=True)).to_have_text("Timing")
    expect(dock_tab(lab, "moved.json.gz")).not_to_have_class(re.compile("jp-mod-dirty"))

    lab.command("filebrowser:refresh")
    page.locator(".jp-DirListing-item", has_text="raw.json").click(button="right")
    page.locator(".lm-Menu-item", has_text="Open With").click()
    page.locator(".lm-Menu-itemLabel").get_by_text("JSON", exact=True).click()
    expect(page.locator(".jp-RenderedJSON:visible")).to_contain_text("jitlab-report")

    lab.run(index)
    lab.save()
    labels = page.locator(".lm-DockPanel .lm-TabBar-tabLabel")
    before = labels.all_inner_texts()
    lab.reload()
    expect(labels).to_have_text(before)
    dock_tab(lab, "raw.json").click()
    expect(page.locator(".jp-RenderedJSON:visible")).to_contain_text("jitlab-report")
    dock_tab(lab, "moved.json.gz").click()
    expect(in_front(lab).locator("h2")).to_have_text("changed")
    dock_tab(lab, "followed").click()
    expect(in_front(lab).locator(".live")).to_be_visible()
    in_front(lab).locator(".finding .place").click()
    expect_cursor(lab, index, 4)
    close_other_tabs(lab)
    # JupyterLab asks whether its recent files are still there.
    gone = [f"api/contents/{name}?" for name in renames]
    page.problems[:] = [each for each in page.problems if not any(url in each for url in gone)]


def test_the_static_html_says_how_to_get_the_full_inspector(lab):
    index = lab.execute(BREAKS.format(name="exported"))
    lab.execute("jitlab.report(exported).save('run.html')")
    stored = "".join(lab.cells()[index]["outputs"][-1]["data"]["text/html"])
    assert "For the full inspector, open the notebook in JupyterLab" in stored
    lab.command("docmanager:open", path="run.html")
    shown = lab.page.frame_locator(".jp-HTMLViewer iframe")
    expect(shown.locator("body")).to_contain_text("press Trust HTML")
    lab.page.get_by_text("Trust HTML").click()
    expect(shown.locator(".box[aria-label=sin]")).to_be_visible()
    close_other_tabs(lab)
    lab.page.problems[:] = [each for each in lab.page.problems if "allow-scripts" not in each]


def test_after_a_page_reload_it_is_live_and_has_what_it_missed(lab):
    index = lab.execute(BREAKS.format(name="reloaded"))
    lab.save()
    # Past the notebook, so that the saved file does not have this update.
    call = "panel.sessionContext.session.kernel.requestExecute({code: 'reloaded(x.double())'})"
    lab.page.evaluate(f"{call}.done.then(() => {{}})")
    lab.reload()
    expect(lab.inspector(index).locator(".live")).to_be_visible()
    expect(lab.inspector(index).locator(".facts")).to_contain_text("2 recompiles")
    lab.execute("reloaded(x[0]);")
    expect(lab.inspector(index).locator(".facts")).to_contain_text("4 recompiles")


def test_a_saved_notebook_reopens_with_no_kernel(lab):
    small = lab.execute(BREAKS.format(name="kept"))
    lab.execute("from jitlab.widgets import snapshot\nsnapshot.STORED_LIMIT //= 10_000")
    large = lab.execute(BREAKS.format(name="summarised"))
    expect(lab.inspector(large).locator(".box[aria-label=sin]")).to_be_visible()
    lab.execute("snapshot.STORED_LIMIT *= 10_000")
    saved = lab.save()
    # JupyterLab 4.4 loses its place in a long notebook while the outputs are drawn.
    saved.cells = [saved.cells[0], saved.cells[small], saved.cells[large]]
    small, large = 1, 2
    # A copy is not trusted, as a notebook from someone else would not be.
    copy = lab.path.with_name("copy.ipynb")
    copy.write_text(json.dumps(saved).replace("import torch", "import  torch"))
    lab.open_with_no_kernel(copy.name)
    lab.page.wait_for_function("jupyterapp.shell.currentWidget.context?.path === 'copy.ipynb'")
    lab.page.evaluate("window.original = panel; (panel = jupyterapp.shell.currentWidget).revealed")
    assert lab.page.evaluate("panel.sessionContext.session") is None

    inspector = lab.inspector(small)
    source_line(inspector, "x.sin()").click()
    expect(inspector.locator(".box[aria-label=sin]")).to_have_attribute("data-mark", "related")
    expect(lab.cell(small).locator(".jitlab-marker")).to_have_count(1)
    expect(show_tab(inspector, "Timing").get_by_label("Call to measure")).to_be_disabled()
    expect(inspector.locator(".live")).to_have_count(0)

    summary = lab.inspector(large)
    expect(summary).to_contain_text("stores only a summary")
    expect(summary).to_contain_text("graph-break")
    lab.page.evaluate("void (panel = original)")
    # ipywidgets' own extension throws on any notebook that is opened with no kernel.
    lab.page.problems[:] = [each for each in lab.page.problems if "jupyterlab-manager" not in each]


def source_of(lab, index):
    return "".join(lab.cells()[index]["source"])


def test_a_finding_is_fixed_applied_undone_and_run_clean(lab):
    index = lab.execute(BREAKS.format(name="mended"))
    typed, inspector = source_of(lab, index), lab.inspector(index)
    inspector.get_by_role("button", name="Try a fix").click()
    expect(inspector.locator(".patch .added")).to_contain_text(["torch.where"])
    assert source_of(lab, index) == typed

    apply, status = inspector.get_by_role("button", name="Apply"), inspector.get_by_role("status")
    apply.click()
    expect(status).to_contain_text("no cell needs to run again")
    assert "h = torch.where(h.sum() > 100, h * 2, h)" in source_of(lab, index)
    lab.page.keyboard.press("ControlOrMeta+z")
    expect(status).to_contain_text("Undone")
    assert source_of(lab, index) == typed

    apply.click()
    expect(status).to_contain_text("Applied")
    lab.page.evaluate("i => panel.model.cells.get(i).sharedModel.undo()", index)
    expect(status).to_contain_text("Undone")
    assert source_of(lab, index) == typed

    apply.click()
    expect(status).to_contain_text("Applied")
    lab.run(index)
    expect(lab.inspector(index).locator(".facts")).to_contain_text("1 graph")
    expect(lab.inspector(index).locator(".finding")).to_have_count(0)


ROUTER = """
    class Router(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

        def forward(self, x):
            if x.sum() > 0:
                y = x * 2
            else:
                y = 1 - x
            if y.mean() > 0:
                y = self.left(y)
            else:
                y = self.right(y)
            return y
"""


def test_a_class_in_an_earlier_cell_takes_a_repair_and_an_offer_and_keeps_its_weights(lab):
    defines = lab.execute(ROUTER)
    lab.execute("router = Router()\nknown = router(x)")
    index = lab.execute("%%jit router --backend aot_eager\nrouter(x);")
    call = lab.add("assert torch.equal(router(x), known)")
    inspector, typed = lab.inspector(index), source_of(lab, defines)

    def breaks_after_a_call():
        lab.run(call)
        counted = lab.execute("len(jitlab.report(router).breaks)")
        [output] = lab.cells()[counted]["outputs"]
        lab.cell(index)
        return int(output["data"]["text/plain"])

    show_tab(inspector, "Timing").get_by_label("Call to measure").fill("x.sin()")
    inspector.get_by_role("button", name="Try a fix").first.click()
    inspector.get_by_role("button", name="Check").click()
    expect(inspector.locator(".patch .added").first).to_be_visible()
    expect(inspector.get_by_role("button", name=re.compile("Trying|Running"))).to_have_count(0)

    note = "# A note.\n"
    edit = "([i, text]) => panel.model.cells.get(i).sharedModel.updateSource(0, 0, text)"
    lab.page.evaluate(edit, [defines, note])
    apply = inspector.get_by_role("button", name="Apply", exact=True)
    kept, offered = inspector.get_by_role("status").all()
    apply.click()
    expect(kept).to_contain_text("has changed since it ran")
    lab.run(defines)
    lab.cell(index)
    apply.click()
    number = lab.cells()[defines]["execution_count"]
    expect(kept).to_contain_text(f"Applied to In[{number}]. The kernel has this code now")
    assert source_of(lab, defines).startswith(note) and "torch.where" in source_of(lab, defines)
    assert breaks_after_a_call() == 1

    inspector.get_by_role("button", name="Apply this offer").click()
    expect(offered).to_contain_text(f"Applied to In[{number}]. The kernel has this code now")
    assert "torch.cond" in source_of(lab, defines) and breaks_after_a_call() == 0

    inspector.get_by_role("button", name="Undo").click()
    expect(offered).to_contain_text(f"Undone in In[{number}]. The kernel has this code now")
    assert source_of(lab, defines) == note + typed and breaks_after_a_call() == 2
