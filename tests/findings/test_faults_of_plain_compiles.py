"""Crashes and wrong results of plain `torch.compile` get a line, and a repair."""

import pickle

import pytest
import torch

import jitlab


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def failure_of(function, *args, **options):
    with pytest.raises(Exception) as raised, jitlab.record() as report:
        torch.compile(function, **options)(*args)
    [failure] = report.failures
    assert type(raised.value).__name__ in failure.type
    return failure


def refusing_atan(graph, inputs):
    assert all(node.target != "atan" for node in graph.graph.nodes), "It has no kernel."
    return graph


def chain(x):
    x = x.exp()
    x = x.atan()
    return x.cos() + 1


def test_an_error_of_a_running_graph_is_reported_and_tried_in_eager():
    def lookup(table, index):
        table = table * 2
        return table[index] + 1

    failure = failure_of(lookup, torch.ones(3), torch.tensor([5]), backend="aot_eager")
    assert (failure.cause.kind, failure.location.line) == ("eager-error", line_of(lookup, 2))


def test_a_backend_that_names_no_node_fails_at_the_first_line_that_it_cannot_take():
    failure = failure_of(chain, torch.ones(3), backend=refusing_atan)
    assert (failure.fault, failure.location.line) == ("compiler", line_of(chain, 2))
    assert "torch.compiler.disable" in failure.remedies[0].text


def test_an_error_that_the_user_catches_takes_no_graph_to_another_process():
    with jitlab.record(), pytest.raises(RuntimeError) as raised:
        torch.compile(chain, backend=refusing_atan)(torch.ones(3))
    assert pickle.loads(pickle.dumps(vars(raised.value)["jitlab_graph"])) is None


def test_a_wrong_python_value_is_blamed_where_it_is_made_and_that_line_is_left_eager():
    def misread(x):
        y = x.sin()
        scale = 3 if torch.compiler.is_compiling() else 2
        y = y + 1
        return y * scale

    compiled, x = jitlab.jit(misread, backend="eager"), torch.ones(3)
    assert jitlab.check(compiled, (x,)).culprit.locations[0].line == line_of(misread, 2)
    repair = jitlab.fix(compiled, (x,))
    assert repair.after.problems == []
    assert "+@torch.compiler.disable" in repair.patch and "-        scale = 3" in repair.patch
    assert "-        y = " not in repair.patch


def test_a_wrong_change_of_an_object_has_a_line_though_no_tensor_is_wrong():
    def noting(x, notes):
        y = x.sin()
        notes.append(torch.compiler.is_compiling())
        return y + 1

    check = jitlab.check(jitlab.jit(noting, backend="eager"), (torch.ones(3), []))
    assert check.culprit.locations[0].line == line_of(noting, 2)


def test_a_function_that_dynamo_has_given_up_on_can_be_repaired_and_stays_skipped():
    def spreading(x):
        for _ in range(3):
            if not x.any():
                break
            x = (x - 1).relu()
        return x

    compiled, x = torch.compile(spreading, backend="eager"), torch.ones(3)
    with jitlab.record() as report:
        compiled(x)
        [offer] = jitlab.fix(compiled, (x,)).of("offered")
        frames = torch._dynamo.utils.counters["frames"]["total"]
        compiled(x)
    assert (offer.change, offer.after.breaks, offer.after.graphs) == ("Drop the early exit", 0, 1)
    assert torch._dynamo.utils.counters["frames"]["total"] == frames and not report.graphs


def test_a_size_that_follows_a_changing_parameter_gets_the_setting_for_parameters():
    def step(weight, update):
        update = update * 2
        return weight - update

    with jitlab.record() as report:
        compiled = torch.compile(step, backend="eager", dynamic=True)
        for size in (3, 4, 5):
            compiled(update=torch.ones(size), weight=torch.nn.Parameter(torch.ones(size)))
    [setting] = report.findings[0].remedies[0].settings
    assert setting.endswith("force_parameter_static_shapes")


def test_leaving_all_the_work_to_python_is_only_offered():
    def misread(x):
        return x * (3 if torch.compiler.is_compiling() else 2)

    repair = jitlab.fix(jitlab.jit(misread, backend="eager"), (torch.ones(3),))
    [offer] = repair.of("offered")
    assert repair.patch is None and "No tensor work" in offer.reason
