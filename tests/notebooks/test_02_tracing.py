def test_the_loop_the_branch_and_the_helper_evaporate(lesson):
    assert lesson["unroll"].operations("dynamo") == ["zeros_like", *["mul", "add"] * 3]
    nodes = lesson["unroll"].report.graphs[0].stages["dynamo"].nodes
    calls = [node for node in nodes if node.op.startswith("call")]
    assert [node.location.line for node in calls].count(3) == 6


def test_the_new_bytecode_calls_the_graph_with_x_alone(lesson):
    assert lesson["bytecode"].lines[:2] == ["A loop before: True", "A loop after: False"]
    assert "__compiled_fn" in lesson["bytecode"].text
    nodes = lesson["unroll"].report.graphs[0].stages["dynamo"].nodes
    assert [node.label for node in nodes if node.op == "placeholder"] == ["x"]


def test_a_shape_does_not_break_the_graph_and_a_value_does(lesson):
    assert lesson["pieces"].lines == [
        "by_shape, function: exp truediv sin",
        "by_value, function: exp sum gt",
        "by_value, resume: truediv sin",
    ]


def test_each_side_gets_a_resume_function_on_demand(lesson):
    assert lesson["resume"].lines == ["function: exp sum gt", "resume: truediv sin", "resume: sin"]


def test_a_break_in_a_loop_leaves_no_graph(lesson):
    assert lesson["loop"].report.graphs == []
    assert lesson["loop"].alarms == [("graph-break", 5), ("not-compiled", 2)]


def test_cond_keeps_both_sides_in_one_graph(lesson):
    assert len(lesson["cond"].report.graphs) == 1
    assert lesson["sides"].lines == ["cond_true_0: sin", "cond_false_0: cos"]


def test_the_exercise_shows_its_two_faults_one_at_a_time(lesson):
    assert lesson["exercise"].report.graphs == []
    assert lesson["check"].text.startswith("Not yet: `if error > 1e-3:`")
    halfway = lesson.edited("solution", "append(error)", "append(error.tolist())")
    assert lesson.hand_in(halfway).startswith("Not yet: `errors.append(error.tolist())`")
    assert lesson.hand_in(lesson.solution).startswith("Solved: one graph")
