import re

import pytest

pytest.importorskip("triton")


def test_both_kernels_agree_with_eager_under_the_interpreter(lesson):
    assert lesson["preview"].text.count("matches eager") == 2
    for kernel in lesson["preview"].report.previews:
        assert (kernel.preview, set(kernel.artifacts)) == ("sm_90", {"ttir", "ttgir", "ptx"})


def test_short_rows_need_no_loop_and_one_load(lesson):
    code = lesson["short"].text
    assert code.startswith("def triton_per_")
    assert (code.count(" for "), code.count("tl.load(")) == (0, 1)
    for mentioned in ("tl.program_id(0)", "xmask", "tl.arange", "tmp0 = tl.load", "tl.sum"):
        assert mentioned in code


def test_long_rows_need_two_of_each(lesson):
    code = lesson["long"].text
    assert (code.count(" for "), code.count("tl.load(")) == (2, 2)
    assert re.findall(r"eviction_policy='(\w+)'", code) == ["evict_last", "evict_first"]


def test_a_warp_sums_in_five_rounds(lesson):
    ptx = lesson["ptx"].text
    within_warp = ptx.partition("bar.sync")[0]
    distances = re.findall(r"shfl\.sync\.bfly\.b32 \S+ \S+ (\d+),", within_warp)
    assert distances == ["16", "8", "4", "2", "1"]
    assert re.search(r"ld\.global\S*\.v4", ptx)


def test_the_exercise(lesson):
    assert re.match(r"Not yet: \d+ instructions use float64", lesson["check"].text)
    assert lesson.hand_in(lesson.solution).startswith("Solved")
