def test_six_operations_become_a_library_call_and_one_kernel(lesson):
    step = lesson["step"]
    assert len(step.operations("dynamo")) == 6
    assert step.alarms == []
    product, fused = (kernel for kernel in step.report.kernels if kernel.phase == "forward")
    assert (product.language, fused.language) == ("library", "c++")
    assert fused.name.startswith("cpp_fused_")
    assert "erf" in fused.code
    assert f"forward c++ {fused.name}, from lines [3, 4, 5]" in lesson["kernels"].lines


def test_backward_is_there_with_what_it_needs(lesson):
    [graph] = lesson["step"].report.graphs
    assert graph.saved
    assert {k.language for k in graph.kernels if k.phase == "backward"} == {"library", "c++"}


def test_it_is_checked_and_timed(lesson):
    [check], [bench] = lesson["faster"].report.checks, lesson["faster"].report.benches
    assert check.ok
    assert {each.aspect for each in check.comparisons} >= {"output", "gradient"}
    assert bench.backward


def test_new_numbers_hit_and_a_short_batch_misses(lesson):
    assert lesson["new-numbers"].text.startswith("Hit")
    assert lesson["short-batch"].text.startswith("Miss")
    assert "`x.shape[0]` changed from 64 to 10" in lesson["short-batch"].text


def test_line_4_breaks_the_graph_in_two(lesson):
    assert lesson["break"].alarms == [("graph-break", 4)]
    assert len(lesson["break"].report.graphs) == 2


def test_the_exercise(lesson):
    assert lesson["check"].text.startswith("Not yet: Python still reads")
    always = lesson.edited("solution", ".clamp(min=1)", "")
    assert "must not be scaled" in lesson.hand_in(always)
    assert lesson.hand_in(lesson.solution).startswith("Solved")


def test_where_solves_it_too_but_has_a_nan_gradient_at_zero(lesson):
    gradient = "torch.func.grad(lambda h: tame.__wrapped__(h).sum())(torch.zeros(1)).item()"
    lesson.run(lesson.solution)
    assert lesson.run(gradient).lines == ["1.0"]
    where = lesson.edited(
        "solution", "(h / peak.clamp(min=1))", "torch.where(peak > 1, h / peak, h)"
    )
    assert lesson.hand_in(where).startswith("Solved")
    assert lesson.run(gradient).lines == ["nan"]
