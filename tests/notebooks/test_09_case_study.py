import pytest


def tally(ran):
    return len(ran.report.graphs), len(ran.report.breaks), len(ran.report.recompiles)


def blamed(ran, code):
    findings = (f for f in ran.report.findings if f.code == code and f.severity != "info")
    return {ran.report.source_line(finding.location) for finding in findings}


def test_as_found_three_lines_make_over_a_dozen_graphs(lesson):
    first = lesson["first"]
    assert len(first.report.graphs) > 12
    assert blamed(first, "graph-break") == {"if scores.isnan().any():", 'print(f"loss {loss:.3f}")'}
    assert blamed(first, "recompile") == {"model.steps += 1"}
    assert blamed(first, "not-compiled") == {"def forward(self, tokens):"}


def test_without_the_nan_branch_only_the_print_breaks(lesson):
    assert blamed(lesson["second"], "graph-break") == {'print(f"loss {loss:.3f}")'}
    assert blamed(lesson["second"], "not-compiled") == set()


def test_without_the_bookkeeping_the_length_costs_a_second_graph(lesson):
    assert tally(lesson["third"]) == (2, 0, 1)
    assert [len(graph.symbols) for graph in lesson["third"].report.graphs] == [0, 1]


def test_it_ends_as_one_graph_that_also_serves_a_new_length(lesson):
    assert tally(lesson["final"]) == tally(lesson["bench"]) == (1, 0, 0)
    assert lesson["final"].alarms == []
    phases = {k.phase for k in lesson["final"].report.kernels if k.language == "c"}
    assert phases == {"forward", "backward"}
    assert lesson["bench"].report.benches[0].backward
    assert "breaks 2 -> 0" in lesson["diff"].lines


def test_every_version_trains_alike(lesson):
    def losses(cell):
        return [float(line.split()[1]) for line in lesson[cell].lines if line.startswith("loss ")]

    assert len(losses("baseline")) == 4
    for cell in ("first", "second", "third", "final"):
        assert losses(cell) == pytest.approx(losses("baseline"), abs=0.002)
    assert "same weights" in lesson["same"].text


def test_it_learns_to_count(lesson):
    ran = lesson.run(
        "with torch.compiler.set_stance('force_eager'):\n"
        "    counter = train(step, [8] * 60)\n"
        "counter(torch.tensor([[3, 4, 5]])).argmax(-1).tolist()"
    )
    assert ran.lines[-1] == "[[4, 5, 6]]"


def test_the_compiled_model_still_refuses_nans(lesson):
    ran = lesson.run(
        "model.embed.weight.data.fill_(torch.nan)\n"
        "try:\n"
        "    loss_of(model, make_batch(8))\n"
        "except RuntimeError as error:\n"
        "    print(error)"
    )
    assert "attention has diverged" in ran.text


def test_the_exercise(lesson):
    assert lesson["check"].text.startswith("Not yet: the shape of `real`")
    assert "not 0" in lesson.hand_in(lesson.edited("solution", ", ignore_index=0", ""))
    assert lesson.hand_in(lesson.solution).startswith("Solved")


def test_fix_finds_two_settings(lesson):
    repair = lesson["fix"].report.repair
    assert len(repair.of("kept")) == 2 and repair.after.problems == []
    assert "reorderable_logging_functions" in repair.cell and "allow_unspec_int" in repair.cell


def test_the_code_as_found_fails_against_the_baseline(lesson):
    assert "failed on" in lesson["gate"].text and "[graph-break]" in lesson["gate"].text
