"""The view itself, on one-file exports of real reports, with the network off."""

import copy
import os
import re

import msgspec
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import jitlab
from jitlab.core.report import Finding, Report

TABS = ["Pipeline", "Guards", "Hooks", "Backward", "Kernels", "Timing"]
MARKUP = "</script><img src=x onerror=window.injected=1>"


def step(x, w):
    h = torch.tanh(x @ w)
    h = h.softmax(-1)
    if h.amax() > 2:
        h = h * 2
    return h.square().mean()


@pytest.fixture(scope="module")
def trained():
    f = jitlab.jit(step)
    w = torch.randn(8, 8, requires_grad=True)
    f(torch.randn(4, 8), w).backward()
    jitlab.profile(f, (torch.randn(4, 8), w))
    return jitlab.report(f)


def report_of(target, *calls):
    compiled = jitlab.jit(target, backend="aot_eager")
    for arguments in calls:
        compiled(*arguments)
    return jitlab.report(compiled)


def line(page, text):
    return page.get_by_role("listbox", name="Source lines").get_by_role("option", name=text)


def node(page, name):
    return page.locator(f".box[aria-label='{name}']")


def marked(locator):
    return locator.and_(locator.page.locator("[data-mark]"))


def show_tab(page, name):
    page.get_by_role("tab", name=name).click()
    return page.get_by_role("tabpanel")


def choose(page, label, value):
    page.get_by_role("combobox", name=label, exact=True).select_option(value)


def test_lines_nodes_and_kernels_are_linked_forward_and_backward(export, trained):
    page = export(trained)
    line(page, "softmax").click()
    expect(node(page, "exp")).to_have_attribute("data-mark", "related")
    expect(marked(node(page, "tanh"))).to_have_count(0)
    expect(marked(page.locator(".chip"))).to_have_count(2)
    choose(page, "Stage", "backward")
    expect(marked(page.locator(".box.operation")).first).to_be_visible()
    expect(page.locator(".chip[aria-pressed=true]")).to_have_attribute(
        "title", re.compile("backward")
    )

    choose(page, "Stage", "forward")
    node(page, "mm").click()
    expect(marked(line(page, ""))).to_have_text([re.compile("x @ w")])
    expect(page.get_by_label("Selection")).to_contain_text("f32[4, 8]")

    page.locator(".chip[title^=cpp_fused]").first.click()
    expect(line(page, "softmax")).to_have_attribute("data-mark", "related")
    expect(node(page, "tanh")).to_have_attribute("data-mark", "related")
    expect(marked(node(page, "mm"))).to_have_count(0)


def test_the_source_tells_which_graph_a_line_is_in(export, trained):
    page = export(trained)
    expect(line(page, "tanh").locator(".graph-chip")).to_have_text(trained.graphs[0].id)
    expect(line(page, "amax").get_by_label("graph break")).to_be_visible()
    expect(line(page, "square").locator(".graph-chip")).to_have_text(trained.graphs[1].id)
    line(page, "square").click()
    expect(node(page, "mean")).to_have_attribute("data-mark", "related")


def test_lines_that_ran_eagerly_are_marked(export):
    def loop(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    page = export(report_of(loop, [torch.ones(2)]))
    expect(line(page, "x.sin()").locator(".eager-chip")).to_be_visible()


def test_every_stage_is_drawn_in_every_form(export, trained):
    page = export(trained)
    for name, stage in trained.graphs[0].stages.items():
        choose(page, "Stage", name)
        last = [each for each in stage.nodes if each.op == "call_function"][-1].name
        page.get_by_role("button", name="Diagram").click()
        expect(node(page, last)).to_be_attached()
        for form, listing in (("List", "Nodes"), ("Code", "Graph code")):
            page.get_by_role("button", name=form, exact=True).click()
            expect(page.get_by_role("listbox", name=listing)).to_contain_text(last)
    choose(page, "Stage", "rewritten bytecode")
    expect(page.get_by_role("listbox", name="Bytecode")).to_contain_text("__compiled_fn")


def test_a_diagram_has_shapes_zoom_pan_search_and_colours(export, trained):
    page = export(trained, viewport={"width": 1100, "height": 500})
    viewport = page.get_by_role("listbox", name="Diagram")
    expect(viewport.locator(".shape").first).to_have_text(re.compile(r"f32\[\d, 8\]"))
    expect(node(page, "tanh")).to_contain_text("k2")
    choose(page, "Colour", "time")
    expect(node(page, "tanh")).to_contain_text(re.compile(r"\d [nµm]s"))

    overflow = "view => view.scrollHeight - view.clientHeight"
    page.get_by_role("button", name="Fit").click()
    assert viewport.evaluate(overflow) == 0
    for _ in range(4):
        page.get_by_role("button", name="Zoom in").click()
    assert viewport.evaluate(overflow) > 200
    before = viewport.evaluate("view => view.scrollTop")
    box = viewport.bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 20, box["y"] + 60, steps=4)
    page.mouse.up()
    assert viewport.evaluate("view => view.scrollTop") == pytest.approx(before + 40, abs=2)

    page.get_by_label("Find a node").fill("aten.gt")
    page.keyboard.press("Enter")
    expect(node(page, "gt")).to_have_attribute("data-mark", "selected")
    expect(node(page, "gt")).to_be_in_viewport()


def test_a_model_folds_by_module_and_search_unfolds_it(export):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()) for _ in range(12)]
    page = export(report_of(nn.Sequential(*blocks), [torch.ones(2, 4)]))
    modules = page.locator(".box.module")
    expect(modules).to_have_count(12)
    modules.first.click()
    expect(page.locator(".frame-name")).to_have_count(1)
    page.locator(".frame-name").click()
    expect(modules).to_have_count(12)
    page.get_by_label("Find a node").fill("gelu_7")
    page.keyboard.press("Enter")
    expect(node(page, "gelu_7")).to_be_in_viewport()


def test_a_graph_too_large_to_draw_is_a_virtualised_list(export):
    def long(x):
        for _ in range(400):
            x = x.sin()
        return x

    page = export(report_of(long, [torch.ones(2)]))
    rows = page.get_by_role("listbox", name="Nodes").get_by_role("option")
    rows.first.click()
    assert rows.count() < 100
    page.keyboard.press("End")
    expect(rows.filter(has_text="sin_399")).to_be_in_viewport()
    page.get_by_role("button", name="Diagram").click()
    expect(page.get_by_text("Too large to draw")).to_be_visible()


def test_a_recompile_leads_to_its_guard_and_to_a_diff(export):
    def scaled(x, mode):
        return x * 2 if mode == "double" else x / 2

    page = export(report := report_of(scaled, [torch.ones(2), "double"], [torch.ones(2), "half"]))
    page.locator(".finding", has_text="recompile").get_by_title("Show the evidence").click()
    expect(page.get_by_role("tab", name="Guards")).to_have_attribute("aria-selected", "true")
    page.get_by_role("button", name="The guard").click()
    guards = page.get_by_role("listbox", name="Guards")
    failed = f"failed → graph {report.graphs[1].id}"
    expect(guards.get_by_role("option", selected=True)).to_contain_text(failed)
    page.get_by_label("Filter guards").fill("double")
    expect(guards.locator(".pickable")).to_have_count(1)

    page.locator(".timeline").get_by_role("button", name="Diff").click()
    expect(page.locator(".diff .removed")).to_contain_text("double")
    choose(page, "Part to compare", "forward")
    expect(page.locator(".diff .added", has_text="aten.div")).to_be_visible()


def test_hooks_are_drawn_where_they_run(export):
    def early(module, inputs, output):
        return output + 1

    def late(module, inputs, output):
        return output * 2

    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    net[0].register_forward_hook(early)
    net[0].weight.register_hook(torch.clone)
    jitlab.jit(net, backend="aot_eager")
    net(torch.ones(4)).sum().backward()
    net[1].register_forward_hook(late)
    net(torch.ones(4))
    page = export(jitlab.report(net))
    hooks = show_tab(page, "Hooks")

    def lane_of(name):
        card = hooks.locator(".hook", has_text=name).bounding_box()
        lanes = {each.inner_text(): each.bounding_box() for each in hooks.locator(".lanes b").all()}
        return next(lane for lane, at in lanes.items() if card["x"] < at["x"] + at["width"])

    assert lane_of("early") == "In the compiled graph"
    assert lane_of("clone") == "In Python, eagerly"
    assert lane_of("late") == "Never runs"
    expect(hooks.get_by_role("listbox", name="Modules").get_by_label("skipped")).to_have_count(1)
    hooks.locator(".hook", has_text="early").click()
    hooks.get_by_role("button", name=re.compile("Show its")).click()
    expect(marked(page.locator(".box.operation"))).to_have_text([re.compile("add")])


def test_hooks_are_drawn_in_the_order_seen_or_in_none(export):
    log = []

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.spare, self.stem = (nn.Linear(2, 2) for _ in range(3))

        def forward(self, x):
            return self.head(self.stem(self.stem(x)))

    net = Net()
    for name, layer in net.named_children():
        layer.register_full_backward_hook(lambda *_, name=name: log.append(f"on net.{name}"))
    jitlab.jit(net, backend="eager")
    net(torch.ones(2, requires_grad=True)).sum().backward()
    report = jitlab.report(net)
    hooks = show_tab(export(report), "Hooks")
    expect(hooks.get_by_label("backward", exact=True).locator(".hook")).to_contain_text(log)
    expect(hooks.locator(".steps .hook")).to_have_count(3)
    expect(hooks.get_by_label("Did not run").locator(".hook")).to_contain_text(["net.spare"])

    # As saved before passes were captured.
    report.passes = []
    report.hooks = [msgspec.structs.replace(hook, id="", ran=None) for hook in report.hooks]
    hooks = show_tab(export(report), "Hooks")
    cards = hooks.get_by_label("Order not seen").locator(".hook")
    cards.last.click()
    expect(marked(cards)).to_have_text([re.compile("net.stem")])
    expect(hooks.locator(".steps")).to_have_count(0)


def test_a_node_opens_its_kernel_and_a_kernel_lights_its_nodes(export, trained):
    page, graph = export(trained), trained.graphs[0]
    choose(page, "Stage", "backward")
    drawn = {each.name for each in graph.stages["backward"].nodes}
    kernels = [kernel for kernel in graph.kernels if kernel.phase == "backward"]
    assert len(kernels) > 1
    for kernel in kernels:
        own = [name for name in kernel.nodes if name in drawn]
        node(page, own[-1]).click()
        expect(node(page, own[-1])).to_contain_text(f"k{graph.kernels.index(kernel) + 1}")
        chip = page.locator(".chip[aria-pressed=true]")
        expect(chip).to_have_text(re.compile(f"k{graph.kernels.index(kernel) + 1} "))
        chip.click()
        expect(chip).to_have_attribute("data-mark", "selected")
        lit = page.locator(".box[data-mark=related]")
        assert sorted(lit.evaluate_all("all => all.map(box => box.ariaLabel)")) == sorted(own)
    expect(page.locator(".box[data-mark=loose]").first).to_be_attached()


def test_a_kernel_that_layers_share_is_shown_at_the_layer_it_was_reached_from(export):
    layers = (nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)) for _ in range(12))
    net = jitlab.jit(nn.Sequential(*layers).requires_grad_(False))
    net(torch.ones(2, 4))
    page = export(jitlab.report(net))
    page.get_by_label("Find a node").fill("net[9] Softmax aten.exp")
    page.keyboard.press("Enter")
    page.get_by_label("Selection").get_by_role("button", name="cpp_fused").click()
    expect(node(page, "exp_9")).to_have_attribute("data-mark", "related")
    expect(node(page, "exp_9")).to_be_in_viewport()
    page.get_by_label("Find a node").fill("")
    page.get_by_role("button", name="List", exact=True).click()
    expect(page.locator(".nodes .row", has_text="exp_9")).to_be_in_viewport()


def test_each_recompile_marks_its_own_guard_and_is_compared_with_the_graph_that_failed(export):
    add = jitlab.jit(lambda x, y, scale: (x + y) * len(scale), backend="eager")
    x, y = torch.ones(2), torch.ones(2)
    add(x, y, [1])
    changes = {
        "has type list": (torch.enable_grad(), x, y, (1,)),
        "has length 1": (torch.enable_grad(), x, y, (1, 2)),
        "different tensors": (torch.enable_grad(), x, x, (1, 2)),
        "torch function modes": (torch.device("meta"), x, x, (1, 2)),
        "grad mode is on": (torch.no_grad(), x, x, (1, 2)),
    }
    for setting, *arguments in changes.values():
        with setting:
            add(*arguments)
    report = jitlab.report(add)
    tab = show_tab(export(report), "Guards")
    compiles = tab.locator(".timeline > li").all()[1:]
    for item, words in zip(compiles, changes, strict=True):
        item.get_by_role("button", name="The guard").click()
        selected = tab.get_by_role("option", selected=True)
        expect(selected).to_contain_text(re.compile(f"{words}.*failed → graph"))

    compiles[-1].get_by_role("button", name="Diff").click()
    tab.get_by_role("combobox", name="Version to compare with").select_option(report.graphs[1].id)
    for item, recompile in zip(compiles[1:3], report.recompiles[1:3], strict=True):
        item.locator(".head").click()
        expect(tab.locator("footer")).to_contain_text(
            f"− graph {recompile.failures[0].graph}, + graph {recompile.graph}"  # noqa: RUF001
        )


def test_a_diff_shows_both_values_of_a_setting(export):
    square = jitlab.jit(lambda x: x @ x, backend="eager")
    for setting in (torch.enable_grad(), torch.no_grad(), torch.autocast("cpu")):
        with setting:
            square(torch.ones(2, 2))
    page = export(jitlab.report(square))
    links = show_tab(page, "Guards").locator(".timeline").get_by_role("button", name="Diff")
    for link, before, after in (
        (links.first, "grad mode is on", "grad mode is off"),
        (links.last, "autocast is off", "autocast is bfloat16 on cpu"),
    ):
        link.click()
        expect(page.locator(".diff .removed", has_text=before)).to_be_visible()
        expect(page.locator(".diff .added", has_text=after)).to_be_visible()


@pytest.mark.parametrize("width", [700, 900, 1100])
def test_the_stage_menu_can_be_read(export, trained, width):
    page = export(trained, viewport={"width": width, "height": 800})
    choose(page, "Stage", "optimised backward")
    title = page.locator(".select[title=Stage] > span")
    expect(title).to_have_text("Optimised backward")
    assert title.evaluate("title => title.scrollWidth <= title.clientWidth")


def test_saved_tensors_and_recomputed_nodes(export):
    def checkpointed(x):
        h = torch.utils.checkpoint.checkpoint(lambda y: y.sin().cos(), x, use_reentrant=False)
        return h.exp().sum(0).tanh()

    page = export(report_of(checkpointed, [torch.ones(8, 4, requires_grad=True)]))
    backward = show_tab(page, "Backward")
    expect(backward.locator(".box.recomputed").first).to_contain_text("↻")
    saved = backward.get_by_role("listbox", name="Saved tensors").get_by_role("option")
    expect(saved).to_contain_text(["128 B", "16 B", "input"])
    expect(saved.first).to_contain_text("exp")
    saved.first.click()
    expect(marked(node(page, "exp"))).to_have_count(1)
    expect(marked(backward.get_by_label("Diagram of backward").locator(".port"))).to_have_count(1)


def test_the_kernel_table_sorts_and_leads_to_code_and_source(export, trained):
    kernels = show_tab(page := export(trained), "Kernels")
    kernels.get_by_role("button", name="Phase").click()
    rows = kernels.get_by_role("listbox", name="Kernels").get_by_role("option")
    by_phase = sorted(trained.kernels, key=lambda kernel: kernel.phase)
    expect(rows.locator(".mono")).to_have_text([kernel.name for kernel in by_phase])
    rows.filter(has_text="cpp_fused_mean").click()
    expect(kernels.get_by_role("listbox", name="Kernel code")).to_contain_text("reduce")
    expect(line(page, "square")).to_have_attribute("data-mark", "related")
    expect(kernels.get_by_role("button", name="Edit")).to_have_count(0)


def test_previews_show_their_lower_forms_and_edits_are_marked(export, trained):
    report = msgspec.json.decode(msgspec.json.encode(trained), type=Report)
    generated = next(kernel for kernel in report.kernels if kernel.language == "c++")
    changes = {"language": "triton", "preview": "sm_90", "artifacts": {"ptx": ".target sm_90a"}}
    report.previews = [msgspec.structs.replace(generated, name="triton_0", **changes)]
    generated.edited = True
    page = export(report)
    expect(page.get_by_role("region", name="Kernel")).to_contain_text("edited")
    page.locator(".chip[title=triton_0]").click()
    choose(page, "Code form", "ptx")
    expect(page.get_by_role("listbox", name="Kernel code")).to_contain_text(".target sm_90a")
    expect(page.locator(".remark")).to_contain_text("not autotuned")
    expect(line(page, "softmax")).to_have_attribute("data-mark", "related")


def test_it_works_by_keyboard(export, trained):
    page = export(trained)
    page.get_by_role("tab", name="Pipeline").focus()
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("tabpanel", name="Guards")).to_be_visible()
    page.keyboard.press("ArrowLeft")
    diagram = page.get_by_role("listbox", name="Diagram")
    expect(diagram).to_be_visible()
    for _ in range(12):
        page.keyboard.press("Tab")
        if diagram.evaluate("view => view.matches(':focus')"):
            break
    for _ in range(3):
        page.keyboard.press("ArrowDown")
    expect(node(page, "mm")).to_have_attribute("data-mark", "selected")
    page.keyboard.press("Escape")
    expect(page.locator("[data-mark]")).to_have_count(0)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_tab_fits_700_px(export, trained, theme):
    page = export(trained, viewport={"width": 700, "height": 800}, color_scheme=theme)
    if not page.evaluate(f"matchMedia('(prefers-color-scheme: {theme})').matches"):
        pytest.skip("Playwright cannot set Firefox's colour scheme")
    expect(page.locator(".inspector")).to_have_attribute("data-theme", theme)
    bars = page.locator(".tab-bar, .summary, .measure, .headings, .pane > header, footer, .results")
    clipped = "bars => bars.filter(b => b.scrollWidth > b.clientWidth).map(b => b.textContent)"
    for tab in TABS:
        expect(show_tab(page, tab).locator("[aria-busy]")).to_have_count(0)
        assert bars.evaluate_all(clipped) == []


def test_empty_tabs_say_how_to_fill_them(export):
    def inference(x):
        return x + 1

    page = export(report_of(inference, [torch.ones(2)]))
    advice = {
        "Hooks": "register_forward_hook",
        "Backward": "requires_grad=True",
        "Kernels": "--backend inductor",
        "Timing": "%jit_bench",
    }
    for tab, words in advice.items():
        expect(show_tab(page, tab)).to_contain_text(words)
    page = export(Report())
    for tab in TABS:
        expect(show_tab(page, tab)).to_contain_text("No ")


def test_a_tab_that_a_log_cannot_fill_says_so(export):
    page = export(Report(unfilled={"hooks": "A log does not tell where hooks ran."}))
    expect(show_tab(page, "Hooks")).to_have_text("A log does not tell where hooks ran.")


def poisoned(value, kind):
    """`value` with markup added to each of its free strings, dictionary keys aside."""
    kinds = msgspec.inspect
    if value is None or isinstance(kind, kinds.StrType):
        return value and value + MARKUP
    if isinstance(kind, kinds.UnionType):
        return poisoned(value, kind.types[0])
    if isinstance(kind, kinds.ListType):
        return [poisoned(item, kind.item_type) for item in value]
    if isinstance(kind, kinds.DictType):
        return {key: poisoned(item, kind.value_type) for key, item in value.items()}
    if isinstance(kind, kinds.StructType):
        fields = [field for field in kind.fields if field.name not in ("file", "op", "stage")]
        changes = {each.name: poisoned(getattr(value, each.name), each.type) for each in fields}
        return msgspec.structs.replace(value, **changes)
    return value


@pytest.mark.parametrize("scripts", [True, False])
def test_markup_in_any_string_stays_text(export, trained, scripts):
    report = poisoned(trained, msgspec.inspect.type_info(Report))
    report.findings.insert(0, Finding("graph-break", "error", f"`{MARKUP}` {MARKUP}"))
    page = export(report, java_script_enabled=scripts)
    if not scripts and "JITLAB_TEST_FIREFOX" in os.environ:
        pytest.skip("Playwright cannot switch off Firefox's scripts")
    expect(page.locator("code", has_text=MARKUP).first).to_be_visible()
    if not scripts:
        expect(page.locator("pre", has_text='extern "C"').first).to_be_attached()
    for tab in TABS if scripts else []:
        expect(show_tab(page, tab).locator("[aria-busy]")).to_have_count(0)
        expect(page.locator("img")).to_have_count(0)
    if scripts:
        expect(page.locator(".chart .trace").first).to_be_attached()
    expect(page.locator("img")).to_have_count(0)


def test_an_edited_kernel_does_not_show_the_originals_time(export, trained):
    report = copy.deepcopy(trained)
    forward = [k for k in report.kernels if (k.language, k.phase) == ("c++", "forward")]
    edited, untouched = forward
    edited.code, edited.edited = edited.code + "// Edited.", True
    rows = show_tab(export(report), "Kernels").get_by_role("option")
    timed = re.compile(r"\d\s[µmn]s")
    expect(rows.filter(has_text=untouched.name).first).to_contain_text(timed)
    expect(rows.filter(has_text=edited.name).first).not_to_contain_text(timed)
