def counts(ran, operation, *stages):
    return [ran.operations(stage).count(operation) for stage in stages]


def test_cheap_operations_are_recomputed(lesson):
    assert counts(lesson["joint"], "sin", "joint", "forward", "backward") == [3, 3, 2]
    assert lesson["cut"].lines[-1] == "Kept for backward: 0 KiB. Eager keeps 512 KiB."


def test_a_matrix_product_is_saved(lesson):
    [saved] = (each for each in lesson["matmul"].report.graphs[0].saved if not each.is_input)
    assert (saved.name, saved.location.line) == ("mm", 3)
    assert counts(lesson["matmul"], "mm", "backward") == [2]
    assert counts(lesson["matmul"], "sin", "backward") == [1]


def test_checkpoint_repeats_it_instead(lesson):
    assert counts(lesson["checkpoint"], "mm", "backward") == [3]
    assert lesson["checkpoint-cut"].lines[-1] == "Kept for backward: 0 KiB"


def test_a_checkpoint_of_one_layer_has_its_product_alive_at_the_peak(lesson):
    [profile] = lesson["memory"].report.profiles
    assert "x @ w" in [each.label for each in profile.memory.at_peak]


def test_tune_finds_a_memory_budget_that_lowers_the_peak(lesson):
    headline = lesson["tune"].lines[0]
    assert "activation_memory_budget" in headline and "the peak of `deep` falls" in headline


def test_a_custom_backward_is_traced(lesson):
    assert lesson["function"].alarms == []
    assert lesson["function-cut"].lines == ["forward mul round div", "backward div clamp mul"]


def test_compiled_autograd_takes_in_the_hook_and_the_loss(lesson):
    report = lesson["autograd"].report
    [backward] = (graph for graph in report.graphs if graph.kind == "compiled-autograd")
    [hook] = report.hooks
    assert (hook.placement, hook.graph) == ("backward-graph", backward.id)
    for derivative in ("expand", "pow", "tanh_backward"):
        assert f"aten.{derivative}" in backward.stages["forward"].code


def test_a_compiler_of_your_own_is_called_three_times(lesson):
    calls = lesson["aot"].lines
    assert [call.split()[0] for call in calls] == ["forward", "backward", "forward"]
    assert "sin" not in calls[1]
    min_cut = "spy, partition_fn=aot.min_cut_rematerialization_partition)"
    assert lesson.run(lesson.edited("aot", "spy)", min_cut)).lines[1].count("sin") == 2


def test_the_exercise(lesson):
    assert lesson["check"].text.startswith("Not yet: it keeps 2048 KiB")
    detached = lesson.edited("exercise", ".sin()", ".sin().detach()")
    assert "gradients have changed" in lesson.hand_in(detached)
    assert lesson.hand_in(lesson.solution).startswith("Solved")
    assert counts(lesson.run(""), "mm", "backward") == [4 + 1]
