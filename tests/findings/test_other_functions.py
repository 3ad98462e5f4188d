"""The advice for a break takes in what other functions do with the value, or on a side."""

import pytest
import torch

import jitlab


def first_remedy(function, *args):
    compiled = jitlab.jit(function, backend="eager")
    compiled(*args)
    return jitlab.report(compiled).findings[0].remedies[0]


def repeated(x, times):
    for _ in range(times):
        x = x * 2
    return x


def shifted(x, by):
    return x + by


def largest(counts):
    return counts.max().item() + 1


def passed_to_a_loop(x, counts):
    return repeated(x.sin(), counts.max().item()).cos()


def returned_to_a_loop(x, counts):
    x = x.sin()
    times = largest(counts)
    return repeated(x, times=times).cos()


def returned_to_arithmetic(x, counts):
    return shifted(x.sin(), largest(counts)).cos()


def listed(x, counts):
    x, numbers = x.sin(), counts.tolist()
    for each in numbers:
        x = shifted(x, each)
    return x


@pytest.mark.parametrize(
    ("function", "is_cured"),
    [
        (passed_to_a_loop, False),
        (returned_to_a_loop, False),
        (returned_to_arithmetic, True),
        (listed, True),
    ],
)
def test_the_setting_for_numbers_leads_only_where_it_leaves_no_break(function, is_cured):
    args = torch.ones(3), torch.tensor([1, 2])
    assert bool(first_remedy(function, *args).settings) == is_cured
    captured = jitlab.jit(function, backend="eager", settings={"capture_scalar_outputs": True})
    captured(*args)
    assert (not jitlab.report(captured).breaks) == is_cured


class Solver(torch.nn.Module):
    def factor(self, a):
        return torch.linalg.cholesky(a)

    def forward(self, a):
        a = a * 2
        if a.diagonal().min() > 0:
            a = self.factor(a)
        return a + 1


def test_both_sides_are_not_run_if_one_calls_a_function_that_may_raise():
    assert first_remedy(Solver(), torch.eye(2)).rewrite == "branches.cond"


def test_a_branch_on_a_captured_size_is_known_for_a_shortcut():
    def positive(x):
        kept = x[x > 0]
        if kept.shape[0] == 0:
            return x.sum()
        return kept.sum()

    f = jitlab.jit(positive, backend="eager", settings={"capture_dynamic_output_shape_ops": True})
    f(torch.ones(3))
    assert jitlab.report(f).findings[0].cause.kind == "empty-shortcut"


@pytest.mark.parametrize(
    ("function", "is_comparison"), [(torch.cov, False), (torch.allclose, True)]
)
def test_a_comparison_within_torchs_own_code_is_not_called_the_users(function, is_comparison):
    def f(x):
        x = x.sin()
        return x * (function(x, x) if is_comparison else function(x))

    compiled = jitlab.jit(f, backend="eager")
    compiled(torch.rand(3, 3))
    kinds = [each.cause.kind for each in jitlab.report(compiled).breaks]
    assert ("tensor-comparison" in kinds) == is_comparison
