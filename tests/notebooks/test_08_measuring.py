"""The notebook claims no timing, so these tests assert none."""

import pytest


def test_compiled_differs_from_eager_by_being_nearer_the_truth(lesson):
    agreement, eager, compiled = (line.split()[-1] for line in lesson["errors"].lines)
    assert agreement == "False"
    assert float(compiled) < float(eager) / 2
    [check] = lesson["verdict"].report.checks
    assert [each.agreement for each in check.comparisons if each.aspect == "output"] == ["rounding"]


def test_check_sees_wrong_gradients_behind_equal_outputs(lesson):
    [check] = lesson["mismatch"].report.checks
    assert [each.agreement for each in check.comparisons if each.aspect == "output"] == ["equal"]
    assert [each.aspect for each in check.differences] == ["gradient"] * 2
    assert all("0" in each.subject for each in check.differences)
    assert check.culprit.stage == "dynamo"


def test_steps_find_where_training_leaves_eager(lesson):
    assert "first at step 21 of 40" in lesson["steps"].text


def test_bench_gives_an_interval_and_a_sweep(lesson):
    timing = lesson["bench"].report.benches[-1].timings["inductor"]
    assert None not in (timing.interval, timing.compile_s)
    sweep = lesson["sweep"].report.benches[-1].sweep
    assert [point.size for point in sweep] == [10, 10_000, 1_000_000]


def test_a_second_compile_comes_from_the_disk_cache(lesson):
    assert "The disk cache: hit" in lesson["again"].text


def test_the_two_kernels_lie_at_opposite_ends_of_the_roofline(lesson):
    product, fused = lesson["layer"].report.kernels
    assert product.flops / product.nbytes == pytest.approx(85, abs=0.5)
    assert fused.flops / fused.nbytes < 1
    [profile] = lesson["profile"].report.profiles
    assert {row.name for row in profile.kernels} == {product.name, fused.name}
    assert profile.machine is not None


def test_the_exercise(lesson):
    assert lesson["check"].text.startswith("Not yet: 273 million")
    assert lesson.hand_in(lesson.solution).startswith("Solved: 8 million")
