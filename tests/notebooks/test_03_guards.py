def test_the_tensor_the_string_the_global_and_torch_are_guarded(lesson):
    guards = lesson["guards"].report.graphs[0].guards
    assert {guard.source for guard in guards} >= {"x", "reduction", "POWER"}
    assert "torch" in {guard.group for guard in guards}


def test_only_the_first_two_calls_hit(lesson):
    answers = lesson["quiz"].lines
    assert [answer.endswith(" hit") for answer in answers] == [True] * 2 + [False] * 5
    assert "transposing miss: `x.stride(0)`" in answers[5]
    assert len(lesson["quiz"].report.graphs) == 1


def test_no_grad_misses(lesson):
    assert lesson["state"].text.startswith("Miss")
    assert "grad mode" in lesson["state"].text


def test_five_sizes_take_three_graphs(lesson):
    _, symbolic, _ = lesson["sizes"].report.graphs
    [symbol] = symbolic.symbols
    assert (symbol.example, symbol.range) == (16, "[2, inf]")
    assert lesson["shapes"].lines == [
        "(8, 4)",
        f"('{symbol.name}', 4) with {symbol.name} in [2, inf]",
        "(1, 4)",
    ]


def test_a_branch_on_a_size_is_a_guard_and_no_break(lesson):
    report = lesson["branch"].report
    assert (len(report.graphs), report.breaks) == (2, [])
    assert "2 <= x.shape[0] <= 10" in report.recompiles[0].failures[0].text


def test_a_counter_uses_up_the_limit_unless_it_is_a_buffer(lesson):
    assert len(lesson["limit"].report.graphs) == 8
    assert ("recompile-limit", 8) in lesson["limit"].alarms
    assert (len(lesson["buffer"].report.graphs), lesson["buffer"].alarms) == (1, [])
    assert lesson.run("fade.calls.item()").lines == ["12"]


def test_the_exercise(lesson):
    assert len(lesson["exercise"].report.graphs) == 4
    assert lesson["check"].text.startswith("Not yet: an episode of 50 steps")
    assert "should be the sum" in lesson.hand_in(lesson.edited("solution", "0.9**t", "0.9"))
    assert lesson.hand_in(lesson.solution).startswith("Solved")
