"""The Backward tab's names, and a profile's memory, in the inspector."""

import re

import torch
from playwright.sync_api import expect

import jitlab


def attention(x, w):
    q, k, v = (x @ w).chunk(3, -1)
    probs = (q @ k.t()).softmax(-1)
    return probs @ v


def profiled():
    target = jitlab.jit(attention, backend="aot_eager")
    arguments = torch.ones(64, 8, requires_grad=True), torch.ones(8, 48, requires_grad=True)
    jitlab.profile(target, arguments, backward=True, budget_s=0.005)
    return jitlab.report(target)


def options(scope, name):
    return scope.get_by_role("listbox", name=name).get_by_role("option")


def test_a_saved_tensor_leads_to_its_line_and_to_what_needs_it(export):
    page = export(profiled())
    page.get_by_role("tab", name="Backward").click()
    expect(page.locator(".totals dd")).to_have_text(["28.7 kB", "28.7 kB"])
    saved = options(page, "Saved tensors").filter(has_text=re.compile(r"^q"))
    expect(saved).to_contain_text(
        "f32[64, 16] test_memory.py:12, a view of x @ w, saved as [16, 64]"
    )
    expect(saved).to_contain_text("for mm in backward of q @ k.t()")
    saved.click()
    lit = page.get_by_role("listbox", name="Source lines").locator("[data-mark]")
    expect(lit.filter(has_text="chunk")).to_have_count(1)
    expect(page.get_by_label("Diagram of forward")).to_contain_text("probs = _softmax")
    page.get_by_text("needed by").locator("..").get_by_role("button").click()
    selected = page.get_by_label("Diagram of backward").get_by_role("option", selected=True)
    expect(selected).to_contain_text("mm")


def test_the_bytes_of_a_dynamic_graph_say_which_sizes_they_are_for(export):
    target = jitlab.jit(lambda x: x.sin().cos(), backend="aot_eager")
    for rows in (2, 100, 7):
        target(torch.ones(rows, requires_grad=True))
    page = export(report := jitlab.report(target))
    page.get_by_role("tab", name="Backward").click()
    saved = page.get_by_role("region", name="Saved tensors")
    expect(saved).not_to_contain_text("The bytes are for")
    page.get_by_role("combobox", name="Graph").select_option(report.graphs[1].id)
    expect(saved).to_contain_text(re.compile(r"400 B.*where x.shape\[0\] = 100"))


def test_any_point_lists_what_is_alive_and_leads_to_its_line(export):
    page = export(report := profiled(), viewport={"width": 600, "height": 800})
    page.get_by_role("tab", name="Timing").click()
    assert page.get_by_label("Call to measure").bounding_box()["width"] >= 280
    view, memory = page.get_by_role("region", name="Memory"), report.profiles[0].memory
    names = options(view, "Alive tensors").locator(".mono")
    expect(names).to_have_text([held.label for held in memory.at_peak])

    assert view.bounding_box()["height"] <= 420  # A cell's tab has that much below its form.

    view.get_by_role("button", name="Eager").click()
    slider = view.get_by_role("slider")
    slider.fill("2")
    expect(names).to_have_text(["q @ k.t()", "x @ w"])
    names.last.click()
    expect(options(view, "Source lines").filter(has_text="chunk")).to_have_attribute(
        "data-mark", "selected"
    )

    plot = view.locator(".nsewdrag")
    plot.click(position={"x": 1, "y": plot.bounding_box()["height"] - 1}, delay=100, force=True)
    expect(slider).to_have_value("0")
    expect(names).to_have_count(0)
    view.get_by_role("button", name="Peak").click()
    expect(view.get_by_role("heading").last).to_contain_text("At the peak")


def test_compiled_autograd_is_shown_as_a_backward(export, shell):
    cell = "net = nn.Linear(2, 2)\nnet(torch.ones(2)).sum().backward()"
    report = shell.jit(cell, "--compiled-autograd")
    page = export(report)
    [whole] = (graph for graph in report.graphs if graph.kind == "compiled-autograd")
    menu = page.get_by_role("combobox", name="Graph")
    assert report.graphs[-1] is whole
    expect(menu).not_to_have_value(whole.id)
    menu.select_option(whole.id)
    expect(page.get_by_role("combobox", name="Stage").locator(":checked")).to_have_text(
        "ATen backward"
    )
    page.get_by_role("tab", name="Backward").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("as compiled autograd captured it")
    expect(page.get_by_label("Diagram of backward")).to_be_visible()
