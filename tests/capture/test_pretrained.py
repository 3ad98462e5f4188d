"""Models that were not written for jitlab."""

import copy

import pytest
import torch

import jitlab

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def assert_complete(report):
    assert [finding for finding in report.findings if finding.severity != "info"] == []
    assert {kernel.phase for kernel in report.kernels} == {"forward", "backward"}
    assert all(kernel.locations and kernel.origins for kernel in report.kernels)
    for graph in report.graphs:
        assert graph.guards and graph.saved and graph.bytecode
        assert {"joint", "optimised forward", "optimised backward"} <= set(graph.stages)
        assert all(node.location for stage in graph.stages.values() for node in stage.nodes)


def test_distilgpt2_matches_plain_torch_compile(shell):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    twin, ids = copy.deepcopy(model), torch.arange(100, 116)[None]
    shell.names.update(model=model, ids=ids)
    shell.run(
        """
        %%jit --quiet model
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        """,
        may_fail=False,
    )
    assert_complete(jitlab.report())

    loss = torch.compile(twin)(ids, labels=ids, use_cache=False).loss
    loss.backward()
    assert torch.equal(shell["loss"], loss)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
