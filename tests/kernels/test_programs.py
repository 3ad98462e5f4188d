import pytest
import torch

from .support import agrees, assert_generated, check_random_program, trained

KNOWN_FAILURES = {
    214: "a maximum ties in bfloat16 but not in float64, so the oracle misjudges the terms' size",
    520: "AOTAutograd's gradient through a result that overlaps itself is wrong, in aot_eager too",
}


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_agree_with_eager(seed, threads):
    threads(1 + seed % 3)
    check_random_program(seed, dynamic=seed % 5 == 4)


def test_a_piece_of_a_buffer_whose_size_has_other_symbols():
    def joined(head, tail):
        return torch.cat([head.sin(), tail.cos()])

    agrees(joined, torch.randn(5), torch.randn(7), dynamic=True)


def test_a_piece_of_symbolic_length_that_is_empty():
    agrees(lambda x: x.flatten().sin()[1:].reshape(-1, 5).cumsum(1), trained(16, 6), dynamic=True)


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: x.cumsum(0), "no kernel was generated"),
        (lambda x: x.round(decimals=1) + 1, "round: Runs in ATen because it rounds to decimal"),
    ],
)
def test_work_left_to_aten_does_not_pass_for_a_kernel(function, complaint, compilations):
    agrees(function, torch.randn(9))
    with pytest.raises(AssertionError, match=complaint):
        assert_generated(compilations, excuses=[])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 600))
def test_many_more_random_programs_agree_with_eager(seed, request, threads):
    threads(1 + seed % 3)
    if reason := KNOWN_FAILURES.get(seed):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    check_random_program(seed, dynamic=seed % 5 == 4)
