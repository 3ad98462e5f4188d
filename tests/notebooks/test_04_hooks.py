def test_the_parameters_are_inputs(lesson):
    parameters = [f"net.{a}.{b}" for a in ("hidden", "out") for b in ("bias", "weight")]
    assert sorted(lesson["inputs"].lines) == [*parameters, "x"]


def test_forward_hooks_are_traced_into_one_graph(lesson):
    assert (len(lesson["forward"].report.graphs), lesson["forward"].alarms) == (1, [])
    assert "clamp" in lesson["forward"].operations("dynamo")
    assert lesson["forward-hooks"].lines == [
        "clip (forward hook on net.hidden): forward-graph",
        "keep (forward hook on net.hidden): forward-graph",
        "Largest activation: 1.0",
    ]


def test_a_late_hook_is_skipped(lesson):
    assert "The hook changed nothing: True" in lesson["late"].lines
    assert lesson["late"].alarms == [("hook-skipped", 8)]


def test_with_guards_it_costs_one_recompile(lesson):
    assert "All zeros: True" in lesson["guarded"].lines
    assert (len(lesson["guarded"].report.recompiles), lesson["guarded"].alarms) == (1, [])


def test_only_the_intermediates_gradient_hook_is_compiled(lesson):
    assert sorted(lesson["tensor-hooks"].lines) == [
        "halve (tensor hook on w): eager",
        "reverse (tensor hook on h): backward-graph",
        "w.grad = -1.5",
    ]


def test_the_compiled_hook_freezes_what_eager_reads_late(lesson):
    assert "w.grad = -1.5" in lesson["frozen"].lines
    assert "hook-frozen" in lesson["frozen"].text
    eager = lesson.edited("frozen", "step(w)", "step.__wrapped__(w)")
    assert "w.grad = -15.0" in lesson.run(f"strength = 1.0\n{eager}").lines


def test_the_modules_own_hook_gets_its_own_graph(lesson):
    ran = lesson.run(lesson.edited("forward", "net.hidden.register", "net.register"))
    assert (ran.report.hooks[0].name, ran.report.hooks[0].placement) == ("clip", "own-graph")


def test_the_exercise_has_a_hint_for_each_of_three_faults(lesson):
    assert lesson["check"].text.startswith("Not yet: the hook does not run")
    running = lesson.edited("exercise", "net(x)", "")
    assert "it breaks the graph" in lesson.hand_in(running)
    assert "it recompiles" in lesson.hand_in(running.replace(".tolist()", ""))
    assert lesson.hand_in(lesson.solution).startswith("Solved")
