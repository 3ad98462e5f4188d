import re

import pytest


def test_the_first_obstacle_is_shown_with_the_way_to_the_rest(lesson):
    first = lesson["first"]
    assert "torch says: Could not guard on data-dependent" in first.text
    assert first.alarms == [("compile-error", 9)]
    assert "looks for more obstacles" in first.text
    assert "def forward" not in first.text and "symbolic_shapes" not in first.text


def test_fix_makes_the_changes_that_the_next_cell_has(lesson):
    added = [line[1:].strip() for line in lesson["fix"].lines if re.match(r"\+ ", line)]
    assert len(added) == 2
    assert all(line in lesson.sources["build"] for line in added)


def test_the_build_is_clean_and_has_kernels(lesson):
    report = lesson["build"].report
    assert lesson["build"].alarms == [] and report.targets == []
    [graph] = report.graphs
    assert [each.size for each in graph.export.dimensions] == ["batch", "length"]
    lines = {location.line for kernel in graph.kernels for location in kernel.locations}
    assert lines >= {9, 10, 12}


def test_the_package_is_checked_and_timed_at_other_sizes(lesson):
    assert "matches `original`" in lesson["checked"].text
    for sizes in ("batch=1, length=12", "batch=64, length=2", "batch=2, length=128"):
        assert any(line.startswith(f"{sizes} match") for line in lesson["checked"].lines)
    assert "batch=1, length=12" in lesson["timed"].text
    assert "fell back" not in lesson["timed"].text
    assert "`ids` is int32, and it was built for int64" in lesson["trust"].text


def test_the_exercise(lesson):
    assert lesson["check"].text.startswith("Not yet. At `scores.shape[0]=1`")
    assert lesson.hand_in(lesson.solution).startswith("Solved")


def test_a_head_that_is_all_nan_for_one_row_is_no_solution(lesson):
    answer = lesson.hand_in(lesson.solution.replace(".nan_to_num(1.0)", ""))
    assert answer.startswith("Not yet. The check is inconclusive at `scores.shape[0]=1`")
    assert "all NaN" in answer


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_minilm_goes_to_a_checked_and_timed_package(lesson):
    pytest.importorskip("transformers")
    blocks = re.findall(r"```python\n(.*?)\n```", lesson.sources["real"], re.DOTALL)
    _, built, measured = map(lesson.run, blocks)
    print(built.text, measured.text)
    assert built.alarms == []
    [graph] = built.report.graphs
    assert {each.size for each in graph.export.dimensions} == {"batch", "length"}
    assert len(graph.kernels) > 30 and all(kernel.origins for kernel in graph.kernels)
    assert "matches `minilm`" in measured.text
    checked = [line for line in measured.lines if re.match(r"batch=\d+, length=\d+ match", line)]
    assert any("batch=1," in line for line in checked)
    assert any("length=512" in line for line in checked)
    assert re.search(r"batch=1, length=\d+ .*x", measured.text)
