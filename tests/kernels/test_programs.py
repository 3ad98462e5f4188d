import pytest

from .support import check_random_program


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_agree_with_eager(seed):
    check_random_program(seed, dynamic=seed % 5 == 4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 600))
def test_many_more_random_programs_agree_with_eager(seed):
    check_random_program(seed, dynamic=seed % 5 == 4)
