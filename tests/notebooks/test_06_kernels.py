import re
from collections import Counter

import pytest

MATRIX = 512 * 256 * 4


def stored(listing):
    return re.findall(r"^ +(\w+)\[.*\] = ", listing, re.MULTILINE)


def test_unfused_it_reads_four_matrices_and_writes_three(lesson):
    loops = lesson["lowered"].text.split("\n\n")
    touched = sum(len(set(re.findall(r"\w+\[256\*i0 \+ i1\]", loop))) for loop in loops)
    written = len(re.findall(r"\[256\*i0 \+ i1\] = ", lesson["lowered"].text))
    assert (touched - written, written) == (4, 3)


def test_inlining_stores_only_the_sum_and_the_result(lesson):
    first, _ = stored(lesson["inlined"].text)
    assert re.search(rf"= sum\(.*\n +{first}\[i0\] = ", lesson["inlined"].text)


def test_fused_it_is_one_loop_over_rows_and_two_trips(lesson):
    assert len(re.findall(r"^for ", lesson["scheduled"].text, re.MULTILINE)) == 1
    [kernel] = lesson["rms"].report.kernels
    assert kernel.nbytes == pytest.approx(2 * MATRIX, rel=0.01)
    # With wide vectors a task takes several rows, each at an offset of its own.
    loads = Counter(re.findall(r"&in0\[.*?\]", kernel.code))
    assert set(loads.values()) == {2}


def test_inductor_has_the_same_plan(lesson):
    [kernel] = lesson["inductor"].report.kernels
    assert kernel.nbytes == pytest.approx(2 * MATRIX, rel=0.01)
    assert re.findall(r"for\(int64_t (x\d)", kernel.code) == ["x0", "x1", "x1"]
    assert "at::vec::Vectorized<float>" in kernel.code


def test_fusion_stops_at_a_product_and_at_a_column_sum(lesson):
    sandwich, balance = lesson["stops"].report.graphs
    timed = any("was timed" in kernel.note for kernel in sandwich.kernels)
    languages = ["c", "library", "c"] if timed else ["c", "c"]
    assert [kernel.language for kernel in sandwich.kernels] == languages
    assert [kernel.language for kernel in balance.kernels] == ["c", "c"]
    assert "only after the last row" in lesson["reasons"].text


def test_the_hand_written_kernel_is_accepted_and_then_put_back(lesson):
    assert "Accepted" in lesson["edit"].text
    assert lesson.run("jitlab.report(rms_norm).kernels[0].edited").lines == ["False"]


def test_the_exercise(lesson):
    assert not lesson["exercise"].report.kernels[0].edited
    assert "differs" in lesson["exercise"].text
    assert lesson["check"].text.startswith("Not yet")
    assert lesson.hand_in(lesson.solution).startswith("Solved")
