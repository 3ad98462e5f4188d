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


def assert_trains_in_one_graph(shell, call):
    shell.run("optimizer = torch.optim.SGD(model.parameters(), 1e-3)")
    shell.run(
        f"""
        %%jit --quiet model
        for _ in range(3):
            {call}.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
        may_fail=False,
    )
    assert_complete(jitlab.report())
    assert len(jitlab.report().graphs) == 1


def test_distilgpt2_matches_plain_torch_compile(shell):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    model.loss_type = "ForCausalLM"  # Unset, it logs a warning, and that breaks the graph.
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


def test_distilbert_in_training_mode(shell):
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilbert-base-uncased"
    model = transformers.AutoModelForMaskedLM.from_pretrained(name).train()
    shell.names.update(model=model, ids=torch.arange(1000, 1016)[None])
    assert_trains_in_one_graph(shell, "model(ids, torch.ones_like(ids), labels=ids)")


def test_a_resnet_in_training_mode(shell):
    transformers = pytest.importorskip("transformers")
    resnet18 = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=4
    )
    model = transformers.ResNetForImageClassification(resnet18).train()
    model.config.problem_type = "single_label_classification"  # Or the first call sets it.
    shell.names.update(model=model)
    assert_trains_in_one_graph(shell, "model(torch.randn(4, 3, 64, 64), torch.arange(4))")
