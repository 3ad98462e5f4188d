"""The reported order and lanes of hooks against logs that the hooks write, in random models."""

import random
import textwrap
import traceback

import pytest
import torch

import jitlab

LOG, LANES = [], []


def note_lane(name):
    """Note where a hook's tensor work is running, by the Python frames around it."""
    stack = traceback.extract_stack()[::-1]
    graphs = [at for at, frame in enumerate(stack) if frame.filename.startswith("<eval_with_key>")]
    hooks = [at for at, frame in enumerate(stack) if frame.name == name]
    if hooks:
        LANES.append((name, "own-graph" if graphs and graphs[0] < hooks[0] else "eager"))
    else:
        LANES.append((name, "graph" if graphs else "nowhere"))


@torch.library.custom_op("jitlab_tests::worked", mutates_args=())
def worked(tensor: torch.Tensor, name: str) -> torch.Tensor:
    note_lane(name)
    return tensor.clone()


worked.register_fake(lambda tensor, name: torch.empty_like(tensor))
worked.register_autograd(lambda ctx, gradient: (gradient, None))


@torch.library.custom_op("jitlab_tests::logged", mutates_args=())
def logged(gradient: torch.Tensor, name: str) -> torch.Tensor:
    """Lets a hook that is traced into a backward graph write to the log when that graph runs."""
    LOG.append((name, ""))
    note_lane(name)
    return gradient.clone()


logged.register_fake(lambda gradient, name: torch.empty_like(gradient))

MODULE_HOOKS = [
    "register_forward_pre_hook",
    "register_forward_hook",
    "register_full_backward_pre_hook",
    "register_full_backward_hook",
]


class Writer:
    """Writes a model, its hooks and a training step as the source of a cell."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.hooks, self.classes, self.paths, self.leaves = [], [], ["net"], []
        self.shared = {}

    def hook(self, body="log.append(({name!r}, ''))", arguments="_"):
        name = f"_hook{len(self.hooks)}"
        self.hooks.append(f"def {name}({arguments}):\n    {body.format(name=name)}")
        return name

    def module_hook(self, method):
        if method not in self.shared or self.random.random() < 0.6:
            body = "log.append(({name!r}, getattr(module, 'path', type(module).__name__)))"
            if method == "register_forward_hook" and self.random.random() < 0.4:
                body += "\n    if hasattr(module, 'path'):"
                body += "\n        return worked(rest[1], {name!r})"
            elif method == "register_forward_pre_hook" and len(self.hooks) % 2:
                body += "\n    if hasattr(module, 'path'):"
                body += "\n        return worked(rest[0][0], {name!r})"
            self.shared[method] = self.hook(body, "module, *rest")
        return self.shared[method]

    def statement(self, children):
        child, other = (f"self.{self.random.choice(children)}" for _ in range(2))
        roll = self.random.random()
        if roll < 0.55:
            return f"x = {child}(x)"
        if roll < 0.7:
            return f"x = {child}(x) + {other}(x.sin())"
        if roll < 0.8:
            return "torch._dynamo.graph_break()"
        if roll < 0.93:
            return f"x = x.cos()\nx.register_hook({self.hook('return logged(_, {name!r})')})"
        return f"x = x.tanh()\nx.register_hook({self.hook()})"

    def module(self, paths, depth):
        """An expression that makes a module, of which there is an instance at each of `paths`."""
        if depth == 0 or (depth < 2 and self.random.random() < 0.5):
            self.leaves += paths
            return "nn.Linear(3, 3)"
        children = self.random.sample(["a", "b", "c", "d"], self.random.randint(2, 3))
        made = {}
        for child in children:
            if self.random.random() < 0.25:
                inner = [f"{path}.{child}[{index}]" for path in paths for index in range(2)]
                layer = self.module(inner, depth - 1)
                made[child] = f"nn.Sequential({layer}, {layer})"
                self.paths += inner
            else:
                made[child] = self.module([f"{path}.{child}" for path in paths], depth - 1)
            self.paths += [f"{path}.{child}" for path in paths]
        body = [self.statement(children) for _ in range(self.random.randint(2, 4))]
        name = f"Block{len(self.classes)}"
        self.classes.append(
            f"class {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            + "".join(f"        self.{child} = {layer}\n" for child, layer in made.items())
            + "    def forward(self, x):\n"
            + textwrap.indent("\n".join([*body, "return x * 1.5"]), " " * 8)
        )
        return f"{name}()"

    def registration(self):
        roll, method = self.random.random(), self.random.choice(MODULE_HOOKS[:2] + MODULE_HOOKS)
        if roll < 0.65:
            prepend = self.random.random() < 0.4
            path = self.random.choice(self.paths)
            return f"{path}.{method}({self.module_hook(method)}, prepend={prepend})"
        if roll < 0.7:
            everywhere = method.replace("register_", "register_module_")
            return f"nn.modules.module.{everywhere}({self.module_hook(method)})"
        tensor = self.random.choice(["x", *(f"{leaf}.weight" for leaf in self.leaves)])
        method = self.random.choice(["register_hook", "register_post_accumulate_grad_hook"])
        body = "log.append(({name!r}, ''))"
        if method == "register_hook":
            body += "\n    return worked(_, {name!r})"
        return f"{tensor}.{method}({self.hook(body)})"

    def cells(self):
        """The cell that makes the model, and a step to run once `net` or `step` is compiled."""
        lines = [f"net = {self.module(['net'], 2)}", "x = torch.ones(2, 3, requires_grad=True)"]
        lines += [f"{path}.path = {path!r}" for path in self.paths]
        lines += [self.registration() for _ in range(self.random.randint(4, 10))]
        on_result = f"y.register_hook({self.hook()})"
        target, step = self.random.choice(
            [
                ("net", f"y = net(x)\n{on_result}\ny.sum().backward()"),
                ("step", "step(x).backward()"),
                ("train", "train(x)"),
            ]
        )
        lines += ["def step(x):\n    return net(x).sum()"]
        lines += ["def train(x):\n    net(x).sum().backward()"]
        return "\n".join([*self.hooks, *self.classes, *lines]), target, step


def reported(report):
    """The runs of hooks, as the hooks would write them."""
    assert report.gaps == []
    assert [each.unseen for each in report.passes if each.unseen] == []
    hooks = {hook.id: hook for hook in report.hooks}
    steps = [step for each in report.passes for step in each.steps if step.hook]
    assert {hook.id for hook in report.hooks if hook.ran} == {step.hook for step in steps}
    for step in steps:
        assert not step.module or hooks[step.hook].owner in ("*", step.module)
    return [(hooks[step.hook].name, step.module) for step in steps]


def lanes(report):
    """The lane of each run of the hooks that do tensor work."""
    names = {hook.id: hook.name for hook in report.hooks if hook.name in dict(LANES)}
    steps = (step for each in report.passes for step in each.steps if step.hook in names)
    return sorted(
        (names[step.hook], step.placement.replace("forward-", "").replace("backward-", ""))
        for step in steps
        if step.module != "GraphModule"
    )


def of_the_model(runs):
    """Dynamo replays a graph's appends by overwriting the list, which loses those that the global
    hooks made for `aot_eager`'s own module meanwhile."""
    return [run for run in runs if run[1] != "GraphModule"]


def check_seed(lab, seed, backend):
    setup, target, step = Writer(seed).cells()
    print(setup)
    lab.names.update(log=LOG, logged=logged, worked=worked)
    lab.run(setup, may_fail=False)
    lab.run(f"{target} = jitlab.jit({target}, backend={backend!r})", may_fail=False)
    # The second cell runs from the cache.
    for _ in range(2):
        LOG.clear(), LANES.clear()
        lab.run(step, may_fail=False)
        report = jitlab.report(lab[target])
        assert of_the_model(reported(report)) == of_the_model(LOG)
        assert lanes(report) == sorted(LANES)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("hook_operator")
@pytest.mark.parametrize("seed", [*range(7), 12])
def test_the_order_and_the_lanes_are_those_of_the_hooks_own_logs(lab, seed):
    check_seed(lab, seed, ["aot_eager", "eager"][seed % 2])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("hook_operator")
@pytest.mark.parametrize("seed", range(100, 130))
def test_many_more_models(lab, seed):
    check_seed(lab, seed, ["aot_eager", "eager"][seed % 2])
