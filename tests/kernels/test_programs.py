import pytest
import torch

from .support import check_random_program


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_agree_with_eager(seed):
    check_random_program(seed, dynamic=seed % 5 == 4)


def test_a_piece_of_a_buffer_whose_size_has_other_symbols():
    def joined(head, tail):
        return torch.cat([head.sin(), tail.cos()])

    head, tail = torch.randn(5), torch.randn(7)
    compiled = torch.compile(joined, backend="jitlab", dynamic=True)
    torch.testing.assert_close(compiled(head, tail), joined(head, tail))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 600))
def test_many_more_random_programs_agree_with_eager(seed):
    check_random_program(seed, dynamic=seed % 5 == 4)
