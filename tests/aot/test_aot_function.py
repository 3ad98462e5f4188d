"""Compilers, modules, errors and reports."""

import copy
import functools
import inspect
import warnings

import pytest
import torch
from torch import nn

import jitlab
from jitlab import aot
from jitlab.aot import aot_function, aot_module, nop, num_of_recompilations


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def line_of(function, offset):
    return inspect.getsourcelines(function)[1] + offset


def waves(x, w):
    h = x @ w
    return h.cos().cos().sum()


class TestCompilers:
    @pytest.mark.parametrize("boxed", [True, False])
    def test_boxed_or_not_with_no_warning(self, agrees, boxed):
        def compiler(graph, _):
            def run(inputs):
                return graph(*inputs)

            run._boxed_call = True
            return run if boxed else graph.forward

        def function(a, b, c):
            return a.sin() * b.cos() * c.sin()

        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            agrees(aot_function(function, compiler), function, leaf(5), leaf(5), leaf(5))

    def test_the_context_names_the_graph_and_backward_waits(self):
        seen = []

        def compiler(graph, _):
            calls = [node for node in graph.graph.nodes if "aten.cos" in str(node.target)]
            seen.append((aot.get_aot_compilation_context()[0], len(calls)))
            return graph

        compiled = aot_function(lambda x: x.sin().sin(), compiler)
        out = compiled(leaf(5))
        compiled(torch.randn(5))
        out.sum().backward()
        assert seen == [(["forward"], 0), (["inference"], 0), (["backward"], 2)]
        assert aot.get_aot_compilation_context()[0] == []

    def test_no_backward_is_compiled_without_grad(self):
        graphs = []
        compiled = aot_function(lambda x: x * 2, nop, lambda g, _: graphs.append(g) or g)
        with torch.no_grad():
            compiled(leaf())
        assert graphs == []
        compiled(leaf()).backward()
        assert (len(graphs), num_of_recompilations()) == (1, 2)

    def test_partitioner_and_decompositions_reach_the_graphs(self, agrees):
        graphs = {}

        def keep(graph, _, name):
            graphs[name] = graph.code
            return graph

        compiled = aot_function(
            torch.tanh,
            functools.partial(keep, name="forward"),
            functools.partial(keep, name="backward"),
            aot.min_cut_rematerialization_partition,
            {torch.ops.aten.tanh_backward.default: lambda grad, y: grad * (1 - y * y)},
        )
        agrees(compiled, torch.tanh, leaf(3))
        assert "aten.tanh" in graphs["forward"]
        assert "tanh_backward" not in graphs["backward"]

    def test_a_failed_compile_is_not_cached(self):
        failures = [ZeroDivisionError("mine")]

        def flaky(graph, _):
            if failures:
                raise failures.pop()
            return graph

        compiled = aot_function(torch.neg, flaky)
        with pytest.raises(ZeroDivisionError, match="mine"):
            compiled(torch.ones(1))
        assert (compiled(torch.ones(1)), num_of_recompilations()) == (-1, 1)

    @pytest.mark.slow
    @pytest.mark.parametrize("hasher", ["StaticShapeHasher", "DynamicShapeHasher"])
    def test_inductor_as_the_compiler(self, agrees, hasher):
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.decomposition import select_decomp_table

        compiled = aot_function(
            waves, compile_fx_inner, decompositions=select_decomp_table(), hasher_type=hasher
        )
        for rows in 4, 7:
            agrees(compiled, waves, leaf(rows, 3), leaf(3, 2))


class TestAutograd:
    def test_a_gradient_that_is_not_contiguous(self):
        x, grad = leaf(6), torch.randn(3, 2)
        out = aot_function(lambda x: (x * 2).view(2, 3).t(), nop)(x)
        torch.testing.assert_close(torch.autograd.grad(out, x, grad)[0], 2 * grad.t().reshape(6))
        out = aot_function(lambda x: x.view(2, 3).t(), nop)(x)
        torch.testing.assert_close(torch.autograd.grad(out, x, grad)[0], grad.t().reshape(6))

    @pytest.mark.parametrize("x", [torch.ones(64), torch.ones(64, requires_grad=True)])
    def test_dropout_under_a_fixed_seed(self, agrees, x):
        def function(x):
            return nn.functional.dropout(x, 0.5) + x

        compiled = aot_function(function, nop)
        agrees(compiled, function, x)
        assert not torch.equal(compiled(x), compiled(x))

    @pytest.mark.parametrize("hasher", ["StaticShapeHasher", "DynamicShapeHasher"])
    def test_retain_graph_at_any_time(self, hasher):
        compiled, x = aot_function(lambda x: x.sin().sin().sum(), nop, hasher_type=hasher), leaf(3)
        (once,) = torch.autograd.grad(compiled(x), x)
        out = compiled(x)
        out.backward(retain_graph=True)
        out.backward()
        torch.testing.assert_close(x.grad, 2 * once)

    def test_one_inside_another_is_inlined(self, agrees):
        inner = aot_function(torch.sin, nop)
        agrees(aot_function(lambda x: inner(x) * 2, nop), lambda x: x.sin() * 2, leaf(3))
        assert num_of_recompilations() == 1

    def test_shapes_that_depend_on_data(self, agrees):
        def positive(x):
            return x[x > 0] * 2

        compiled = aot_function(positive, nop)
        for values in [1.0, -1.0, 2.0], [-1.0, -1.0, 2.0]:
            agrees(compiled, positive, torch.tensor(values, requires_grad=True))


class TestModules:
    @pytest.fixture
    def net(self):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 3))

    @pytest.mark.parametrize(
        ("hasher", "count"), [("StaticShapeHasher", 3), ("DynamicShapeHasher", 2)]
    )
    def test_training_then_evaluating(self, agrees, net, hasher, count):
        eager, compiled = copy.deepcopy(net), aot_module(net, nop, hasher_type=hasher)
        for training, rows in (True, 5), (True, 6), (False, 5), (True, 5):
            agrees(compiled.train(training), eager.train(training), leaf(rows, 3))
            torch.testing.assert_close(net.state_dict(), eager.state_dict())
            gradients = [[p.grad for p in module.parameters()] for module in (compiled, eager)]
            torch.testing.assert_close(*gradients)
        assert num_of_recompilations() == count

    def test_later_changes_to_the_module_are_seen(self, agrees, net):
        compiled = aot_module(net, nop)
        edits = [
            lambda: None,
            lambda: setattr(net[0], "weight", nn.Parameter(torch.randn(4, 3))),
            lambda: setattr(net[2], "p", 0.1),
            lambda: net.__setitem__(2, nn.Tanh()),
            lambda: net[0].register_forward_hook(lambda module, args, out: out.sin()),
        ]
        for edit in edits:
            edit()
            agrees(compiled, net, leaf(5, 3))
        assert num_of_recompilations() == 4

    def test_tied_weights_and_a_rebound_buffer(self):
        class Tied(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
                self.b.weight = self.a.weight
                self.register_buffer("steps", torch.zeros(()))

            def forward(self, x, factor):
                self.steps = self.steps + 1
                return self.b(self.a(x)).sum() * self.steps * factor

        net, x = Tied(), torch.randn(2)
        eager, compiled = copy.deepcopy(net), aot_module(net, nop, static_argnums=1)
        for module in (eager, compiled) * 2:
            module(x, 3).backward()
        torch.testing.assert_close(net.a.weight.grad, eager.a.weight.grad)
        assert net.steps == 2

    def test_a_copy_runs_its_own_weights(self):
        compiled, x = aot_module(nn.Linear(2, 1, bias=False), nop), torch.ones(2)
        twin = copy.deepcopy(compiled)
        nn.init.zeros_(twin.orig_module.weight)
        assert compiled(x) != 0
        assert twin(x) == 0


class TestErrors:
    @staticmethod
    def scale(x, p=None, *rest, eps=None):
        return x

    @pytest.mark.parametrize(
        ("args", "kwargs", "static", "message"),
        [
            ([2], {}, None, r"`p` is of type int.*`static_argnums=\(1,\)`"),
            ([], {"p": 0.5}, None, r"`p` is of type float.*`static_argnums=\(1,\)`"),
            ([1, "s"], {}, 1, r"`rest\[0\]` is of type str.*`static_argnums=\(1, 2\)`"),
            ([], {"eps": True}, None, "`eps` is of type bool.*functools.partial"),
            ([{"t": torch.ones(1), "k": 2}], {}, None, r"`p\['k'\]` is of type int.*of its own"),
            ([[1, 2]], {}, 1, "static argument `p`.*unhashable type: 'list'.*a tuple for a list"),
            ([(torch.ones(1),)], {}, 1, "static argument `p` holds a tensor"),
            ([torch.eye(2).to_sparse()], {}, None, "`p` is a torch.sparse_coo tensor"),
        ],
    )
    def test_an_argument_that_cannot_be_cached(self, args, kwargs, static, message):
        with pytest.raises(RuntimeError, match=message):
            aot_function(self.scale, nop, static_argnums=static)(leaf(2), *args, **kwargs)
        assert num_of_recompilations() == 0

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"hasher_type": "DynamicShapeHash"}, "Did you mean 'DynamicShapeHasher'"),
            ({"static_argnums": -1}, "positions from 0"),
            ({"static_argnums": "w"}, "positions from 0"),
            ({"static_argnums": 2}, r"has 2, but .* \(x, w\)"),
            ({"bw_compiler": "inductor"}, "`bw_compiler` must be callable"),
        ],
    )
    def test_bad_options(self, options, message):
        with pytest.raises(jitlab.JitlabError, match=message):
            aot_function(waves, nop, **options)

    def test_a_parameter_from_a_closure_does_not_lose_its_gradient_silently(self):
        layer = nn.Linear(2, 3)
        compiled = aot_function(lambda x: layer(x), nop)
        with pytest.raises(RuntimeError, match=r"shape \[3, 2\] that requires grad.*aot_module"):
            compiled(torch.ones(2))
        with torch.no_grad():
            torch.testing.assert_close(compiled(torch.ones(2)), layer(torch.ones(2)))

    def test_a_result_that_hides_its_tensors(self):
        with pytest.raises(RuntimeError, match="holds a `slice`"):
            aot_function(lambda x: slice(x + 1), nop)(torch.ones(2))

    def test_a_branch_on_data(self):
        with pytest.raises(RuntimeError, match=r"reads a tensor's value.*jitlab\.jit"):
            aot_function(lambda x: x if x.sum() > 0 else -x, nop)(torch.ones(2))


class TestReports:
    def test_graphs_saved_tensors_and_lines(self):
        compiled = aot_function(waves, nop)
        assert jitlab.report(compiled).targets[0].status == "waiting"
        compiled(leaf(4, 3), leaf(3, 2))
        report = jitlab.report(compiled)
        (graph,) = report.graphs
        assert (list(graph.stages), report.findings) == (["joint", "forward", "backward"], [])
        assert [n.label for n in graph.stages["forward"].nodes[:2]] == ["x", "w"]
        assert {s.name: s.nbytes for s in graph.saved if not s.is_input} == {"mm": 32, "cos": 32}
        backward = graph.stages["backward"].nodes
        for target, source, origins in [
            ("aten.mm.default", "h = x @ w", {"mm"}),
            ("aten.sin.default", "return h.cos().cos().sum()", {"cos", "cos_1"}),
        ]:
            nodes = [node for node in backward if node.target == target]
            assert {report.source_line(node.location) for node in nodes} == {source}
            assert {node.origin for node in nodes} == origins
        assert {"`x.shape` is (4, 3)", "grad mode is on"} <= {g.text for g in graph.guards}
        assert graph.location.line == line_of(waves, 0)

    def test_the_reason_for_each_recompile(self):
        def function(x, p, extra=None):
            return x * p

        compiled, x = aot_function(function, nop, static_argnums=1), torch.ones(3)
        calls = [(torch.ones(2), 1), (x, 1), (x, 2), (x.double(), 2), (x.double(), 2, None)]
        for args in [*calls, (x.double(), 2, (x,)), (x.double(), 2, x)]:
            compiled(*args)
        with torch.no_grad():
            compiled(x.double(), 2, x)
        report = jitlab.report(compiled)
        assert [recompile.failures[0].text for recompile in report.recompiles] == [
            "`x.shape` changed from (2,) to (3,)",
            "`p` changed from 1 to 2",
            "`x.dtype` changed from float32 to float64",
            "the form of the call changed from (_, _) to (_, _, _)",
            "the structure of `extra` changed from None to (_,)",
            "the structure of `extra` changed from (_,) to _",
            "grad mode changed from on to off",
        ]
        assert any("DynamicShapeHasher" in finding.fix for finding in report.findings)

    def test_a_recompile_names_the_line_that_depended_on_a_size(self):
        def function(x):
            if x.shape[0] > 4:
                return x.sin()
            return x.cos()

        compiled = aot_function(function, nop, hasher_type="DynamicShapeHasher")
        compiled(torch.ones(3))
        compiled(torch.ones(6))
        report = jitlab.report(compiled)
        (recompile,) = report.recompiles
        assert recompile.reason.startswith("`x.shape[0]` is 6, so ")
        assert recompile.location.line == line_of(function, 1)
        assert [(s.source, s.example) for s in report.graphs[1].symbols] == [("x.shape[0]", 6)]

    def test_a_modules_nodes_know_their_submodule(self):
        compiled = aot_module(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), nop)
        compiled(leaf(3, 2))
        nodes = jitlab.report(compiled).graphs[0].stages["backward"].nodes
        assert {n.module for n in nodes if "threshold_backward" in n.target} == {"self.1"}

    def test_two_partitioners_compared(self):
        kept = aot_function(waves, nop)
        recomputed = aot_function(waves, nop, partition_fn=aot.min_cut_rematerialization_partition)
        for compiled in kept, recomputed:
            compiled(leaf(4, 3), leaf(3, 2))
        diff = jitlab.diff(kept, recomputed)
        assert diff.saved_nbytes == (64, 32)
        assert ("removed", "`cos` in graph 0/0") in [(c.kind, c.subject) for c in diff.saved]
        assert [change.after for change in diff.config] == ["min_cut_rematerialization_partition"]
        backward = jitlab.report(recomputed).graphs[0].stages["backward"]
        assert "cos" in [node.name for node in backward.nodes if node.recomputed]

    def test_the_inspector_follows_new_compiles(self, tmp_path):
        compiled, seen = aot_function(waves, nop), []
        compiled.jitlab_feed.subscribe(lambda report: seen.append(len(report.graphs)))
        inspector = jitlab.inspect(compiled)
        waiting = inspector.get_state()
        compiled(leaf(4, 3), leaf(3, 2))
        assert seen == [1]
        assert inspector.get_state() != waiting
        inspector.close()
        jitlab.report(compiled).save(tmp_path / "aot.json")
        assert jitlab.load(tmp_path / "aot.json").graphs == jitlab.report(compiled).graphs
