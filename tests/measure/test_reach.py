"""Whatever a call reaches is put back, or else its use is stopped, as `test_effects.py` shows."""

import array
import contextvars
import functools
import io
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import torch
from torch import nn

import jitlab
from jitlab.core.trials.trial import silence
from tests.measure.snapshots import snapshot_of

KINDS = {}


def kind(build):
    """`build` returns a function that changes some state, and one that reads it."""
    return KINDS.setdefault(build.__name__, build)


@kind
def tensor_attributes(_):
    weight = nn.Parameter(torch.ones(1))
    weight.main_grad = torch.zeros(1)

    def change():
        weight.main_grad.add_(1)
        weight.seen = True

    return change, lambda: (weight.main_grad.item(), hasattr(weight, "seen"))


@kind
def weak_references(_):
    norms = [nn.BatchNorm1d(1) for _ in range(2)]
    reference, proxy = weakref.ref(norms[0]), weakref.proxy(norms[1])
    table = weakref.WeakKeyDictionary({norms[0]: torch.zeros(1)})

    def change():
        reference()(torch.randn(2, 1)), proxy(torch.randn(2, 1))
        table[reference()].add_(1)

    return change, lambda: ([int(n.num_batches_tracked) for n in norms], table[norms[0]].item())


@kind
def a_module_that_the_function_imports(folder):
    (folder / "settings_of_a_test.py").write_text("step = 0")
    sys.path.insert(0, str(folder))
    try:
        module = __import__("settings_of_a_test")
    finally:
        sys.path.pop(0)

    def change():
        import settings_of_a_test

        settings_of_a_test.step += 1
        settings_of_a_test.started = True

    return change, lambda: (module.step, hasattr(module, "started"))


@kind
def a_new_class_attribute(_):
    class Counted:
        def go(self):
            Counted.calls = getattr(Counted, "calls", 0) + 1

    return Counted().go, lambda: getattr(Counted, "calls", 0)


@kind
def thread_and_context_locals(_):
    local, variable = threading.local(), contextvars.ContextVar("step", default=0)

    def change():
        local.seen = True
        variable.set(variable.get() + 1)

    return change, lambda: (dict(vars(local)), variable.get())


@kind
def buffers(folder):
    numbers, mapped = array.array("f"), np.memmap(folder / "mapped", "f4", "w+", shape=1)

    def change():
        numbers.append(1)
        mapped[0] += 1

    return change, lambda: (len(numbers), float(mapped[0]))


@kind
def what_decorators_hold(_):
    seen = []
    table = functools.lru_cache(8)(lambda: {"calls": 0})
    dispatch = functools.singledispatch(lambda _: None)
    dispatch.register(int, seen.append)
    table()

    def change():
        table()["calls"] += 1
        dispatch(1)

    return change, lambda: (table()["calls"], len(seen))


@kind
def a_custom_operators_body(_):
    seen = []

    @torch.library.custom_op("jitlab_test::tally", mutates_args=())
    def tally(x: torch.Tensor) -> torch.Tensor:
        seen.append(1)
        return x.clone()

    return lambda: torch.ops.jitlab_test.tally(torch.ones(1)), lambda: len(seen)


@kind
def settings(_):
    def change():
        os.environ["JITLAB_TEST_STEP"] = "1"
        torch.set_default_dtype(torch.float64)
        torch.backends.cudnn.benchmark = True

    def read():
        return os.getenv("JITLAB_TEST_STEP"), torch.ones(1).dtype, torch.backends.cudnn.benchmark

    return change, read


@kind
def a_new_class(_):
    net = nn.Linear(2, 2)
    return lambda: nn.utils.parametrizations.weight_norm(net), lambda: list(net.state_dict())


@kind
def a_class_that_is_taken_away(_):
    net = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))

    def read():
        return type(net), net.weight.tolist()

    return lambda: nn.utils.parametrize.remove_parametrizations(net, "weight"), read


@kind
def data_frames_and_buffers_in_memory(_):
    table, text = pandas.DataFrame({"loss": [1.0]}), io.StringIO()

    def change():
        table.loc[len(table)] = 2.0
        text.write("ran")

    return change, lambda: (table["loss"].tolist(), text.getvalue())


@kind
def the_place_in_a_file_that_is_read(folder):
    (folder / "data").write_bytes(b"abc")
    file = (folder / "data").open("rb")
    return lambda: file.read(1), file.tell


@kind
def what_a_torchscript_module_holds(_):
    net = nn.Sequential(torch.jit.script(nn.BatchNorm1d(1)))
    return lambda: net(torch.randn(2, 1)), lambda: net[0].running_mean.item()


@pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)
def test_each_kind_of_state_is_seen_and_put_back(build, tmp_path):
    change, read = build(tmp_path)
    before, state = read(), snapshot_of([("change", change)])
    try:
        change()
        assert read() != before and state.changes()
    finally:
        state.restore()
    assert read() == before and state.caveats == []


def test_what_a_global_hook_changes_is_put_back():
    seen, net = [], jitlab.jit(nn.Linear(1, 1), backend="eager")
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append(1)):
        jitlab.check(net, (torch.ones(1),))
    assert seen == []


@pytest.mark.parametrize("file", ["<stdin>", "<python-input-3>", "<command-123>", "<console>"])
def test_code_from_any_prompt_is_the_users_own(file):
    names = {"total": torch.zeros(3), "__name__": "__main__"}
    exec(compile("def f(x):\n    return total.add_(x).sin()", file, "exec"), names)
    target = jitlab.jit(names["f"], backend="eager")
    assert jitlab.check(target, (torch.ones(3),)).ok and not names["total"].any()
    assert jitlab.report(target).graphs[0].location.file == file


def test_ordinary_training_objects_get_no_caveat():
    net = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 4), nn.LSTM(4, 4))
    nn.utils.parametrizations.spectral_norm(net[0].linear1)
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(2)))
    kit = [net, optimizer, scheduler, loader, torch.amp.GradScaler("cpu"), nn.functional.relu]
    assert snapshot_of([("kit", kit)]).caveats == []


def test_checks_on_two_threads_take_turns():
    targets = [jitlab.jit(f, backend="eager") for f in (lambda x: x.sin(), lambda x: x.cos())]
    streams = sys.stdout, sys.stderr

    def outcomes(target):
        return {jitlab.check(target, (torch.ones(5),)).outcome for _ in range(40)}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(outcomes, targets)) == [{"match"}, {"match"}]
    finally:
        sys.setswitchinterval(interval)
    assert (sys.stdout, sys.stderr) == streams


def test_another_thread_still_prints(capsys):
    with silence(), ThreadPoolExecutor(1) as pool:
        print("an extra run")
        pool.submit(print, "a download").result()
    assert capsys.readouterr().out == "a download\n"
