"""A trial stops what it could not undo, before it happens."""

import functools
import gc
import importlib
import logging
import signal
import threading
import time

import pytest
import torch

import jitlab
from jitlab.core.errors import JitlabError
from tests.measure.worlds import EFFECTS, HARMLESS, World

TOOLS = {
    "check": jitlab.check,
    "bench": functools.partial(jitlab.bench, budget_s=0.02),
    "profile": functools.partial(jitlab.profile, budget_s=0.02),
    "fix": jitlab.fix,
    "tune": functools.partial(jitlab.tune, budget_s=0.02),
}
X = (torch.ones(2),)


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with World(tmp_path) as made:
        yield made


@pytest.mark.parametrize("kind", EFFECTS)
def test_an_effect_is_stopped_at_its_line(world, kind):
    step, before = world.step(EFFECTS[kind]), world.look()
    with pytest.raises(JitlabError, match="--allow-effects") as refusal:
        jitlab.check(step, X)
    assert world.look() == before
    if kind not in ("a file in a tuple", "a thread with a library's function"):
        assert "step.py" in str(refusal.value)
    step(*X)
    assert world.look() != before


@pytest.mark.parametrize("kind", HARMLESS)
def test_what_harms_nothing_passes_and_is_not_repeated(world, kind):
    step, before = world.step(HARMLESS[kind]), world.look()
    assert jitlab.check(step, X).ok
    assert world.look() == before


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_every_tool_stops_a_write_and_repeats_it_if_asked(world, tool):
    step = world.step(EFFECTS["append"])
    with pytest.raises(JitlabError, match=r"`with open.*step.py:3\) would write `old`"):
        tool(step, X)
    assert (world.folder / "old").read_text() == "old"
    tool(step, X, allow_effects=True)
    assert (world.folder / "old").read_text().startswith("old..")


def test_a_write_at_a_later_step_is_stopped_too(world):
    step = world.step("if random.random() < 0.2:\n    log.write('.'), log.flush()")
    world.names["random"].seed(0)  # Its first draws are large.
    before = world.look()
    with pytest.raises(JitlabError, match="would use `log`"):
        jitlab.bench(step, X, budget_s=0.5)
    assert world.look() == before


def test_a_library_may_fill_its_cache_but_not_a_path_that_it_is_given(world, monkeypatch):
    packages, cache = world.folder / "site-packages", world.folder / ".cache"
    packages.mkdir(), cache.mkdir()
    (packages / "caching.py").write_text(
        "import tempfile\ndef load(name='table', path=None):\n"
        "    with open(path or f'.cache/{name}', 'w'), tempfile.TemporaryDirectory():\n"
        "        pass\n"
    )
    monkeypatch.syspath_prepend(packages)
    assert jitlab.check(world.step("import caching\ncaching.load()"), X).ok
    with pytest.raises(JitlabError, match="would write"):
        jitlab.check(world.step("import caching\ncaching.load(path='.cache/mine')"), X)
    assert [each.name for each in cache.iterdir()] == ["table"]


def test_a_module_of_the_users_is_not_imported_by_a_trial(world, monkeypatch):
    (world.folder / "not_yet_imported.py").write_text("steps = 0")
    monkeypatch.syspath_prepend(world.folder)
    step = world.step("import not_yet_imported\nnot_yet_imported.steps += 1")
    with pytest.raises(JitlabError, match="has not been imported yet"):
        jitlab.check(step, X)
    module = importlib.import_module("not_yet_imported")
    assert jitlab.check(step, X).ok and module.steps == 0


def test_a_backward_may_not_free_the_history_of_a_global():
    w = torch.ones(2, requires_grad=True)
    hidden, f = w.exp(), jitlab.jit(lambda x: x.sin(), backend="eager")
    with pytest.raises(JitlabError, match="free the autograd history of `hidden`"):
        jitlab.check(lambda x: (f(x) * hidden).sum().backward(), X)
    hidden.sum().backward()
    assert w.grad.tolist() == hidden.tolist()


def test_a_thread_that_the_call_leaves_running_ends_with_the_trial(world):
    step = world.step(
        "def later():\n    while not Path('go').exists():\n        time.sleep(0.01)\n"
        "    open('late', 'w').close()\nthreading.Thread(target=later, name='later').start()"
    )
    jitlab.check(step, X)
    (world.folder / "go").touch()
    for thread in (each for each in threading.enumerate() if each.name == "later"):
        thread.join()
    assert not (world.folder / "late").exists()


@pytest.mark.parametrize("allow_effects", [False, True])
def test_what_another_thread_writes_is_never_lost(allow_effects):
    items, made, stop = [], [], threading.Event()
    f = jitlab.jit(lambda x: x * 2, backend="eager")

    def produce():
        while not stop.wait(0.001):
            items.append(0), made.append(0)

    producer = threading.Thread(target=produce, name="producer")
    producer.start()
    try:
        assert jitlab.check(f, X).ok  # It shares nothing with the thread.
        if allow_effects:
            result = jitlab.check(lambda x: f(x) + sum(items), X, allow_effects=True)
            assert result.ok and "`producer`" in result.caveats[0]
        else:
            with pytest.raises(JitlabError, match=r"`items` is also in reach of .* `producer`"):
                jitlab.check(lambda x: f(x) + sum(items), X)
    finally:
        stop.set()
        producer.join()
    assert len(items) == len(made) > 0


def test_another_thread_still_writes_and_logs(tmp_path, caplog):
    f, ticks, stop = jitlab.jit(lambda x: x * 2, backend="eager"), [], threading.Event()

    def tick():
        while not stop.wait(0.001):
            with (tmp_path / "ticks").open("a") as file:
                file.write(".")
            logging.getLogger("ticker").warning("tick")
            ticks.append(1)

    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        jitlab.check(lambda x: time.sleep(0.02) or f(x), X)
    finally:
        stop.set(), ticker.join()
    assert len((tmp_path / "ticks").read_text()) == caplog.messages.count("tick") == len(ticks) > 0


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_stop_ends_a_tool_even_if_the_call_swallows_it(tool):
    f, total = jitlab.jit(lambda x: x * 2, backend="eager"), torch.zeros(2)

    def step(x):
        total.add_(f(x))
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            return total + 1

    with pytest.raises(KeyboardInterrupt):
        tool(step, X)
    assert not total.any() and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_older_garbage_still_saves_itself_when_a_trial_collects_it(world):
    class Journal:
        def __del__(self):
            (world.folder / "saved").write_text("saved")

    step = world.step("import gc\ngc.collect(0)")
    gc.disable()
    try:
        journal = Journal()
        journal.itself = journal
        del journal
        assert jitlab.check(step, X).ok
    finally:
        gc.enable()
    assert (world.folder / "saved").read_text() == "saved"


LIBRARIES = """\
import cv2, h5py, soundfile, tqdm, pyarrow as pa, pyarrow.csv, pyarrow.feather, pyarrow.parquet
import duckdb, polars, tokenizers
image, arrow = np.ones((16, 16, 3), "uint8"), pa.table({"a": [1], "b": [2]})
with h5py.File("read.h5", "w") as file:
    file["n"] = [0]
read_only, group = h5py.File("read.h5"), h5py.File("open.h5", "w").create_group("g")
counts = group.create_dataset("n", data=[0])
group.file.flush(), pa.parquet.write_table(arrow, "read.parquet")
sound = soundfile.SoundFile("open.wav", "w", 8000, 1)
parquet = pa.parquet.ParquetWriter("open.parquet", arrow.schema)
bar = tqdm.tqdm(total=9, mininterval=0, file=log)
"""
NATIVE_EFFECTS = [
    "table.to_parquet('old')",
    "arrow.to_pandas().to_parquet('parts', partition_cols=['a'])",
    "pa.parquet.ParquetWriter(schema=arrow.schema, where='old').close()",
    "pa.feather.write_feather(arrow, 'old')",
    "pa.csv.write_csv(arrow, 'old')",
    "pa.ipc.new_file('old', arrow.schema).close()",
    "cv2.imwrite(img=image, filename='new.png')",
    "cv2.VideoWriter('new.avi', cv2.VideoWriter.fourcc(*'MJPG'), 5, (16, 16)).write(image)",
    "h5py.File('new.h5', 'w').close()",
    "soundfile.write('new.wav', np.zeros(9), 8000)",
    "polars.DataFrame({'a': [1]}).write_parquet(file='old')",
    "polars.DataFrame({'a': [1]}).write_json('old')",
    "polars.LazyFrame({'a': [1]}).sink_csv('old')",
    "tokenizers.Tokenizer(tokenizers.models.BPE()).save('old')",
    "duckdb.connect('new.duckdb').close()",
    "counts[0] += 1; counts.flush()",
    "group.attrs['step'] = 1; group.file.flush()",
    "sound.write(np.zeros(9))",
    "parquet.write_table(arrow)",
    "bar.update()",
]


@pytest.mark.slow
def test_native_libraries_may_read_and_may_not_write(world):
    exec(LIBRARIES, world.names)
    for line in NATIVE_EFFECTS:
        step, before = world.step(line), world.look()
        with pytest.raises(JitlabError, match="--allow-effects"):
            jitlab.check(step, X)
        assert world.look() == before, line
        step(*X)
        assert world.look() != before, line
    reads = "read_only['n'][0], pandas.read_parquet('read.parquet'), table.to_parquet()"
    reads += "\npolars.read_parquet('read.parquet').write_csv(), duckdb.connect().close()"
    assert jitlab.check(
        world.step(f"{reads}\nassert isinstance(pa.OSFile('old'), pa.OSFile)"), X
    ).ok
    world.names["bar"].close()


def test_a_shared_mapping_of_a_file_is_stopped(tmp_path):
    def f(x):
        return x + torch.from_file(str(tmp_path / "kept"), shared=True, size=2).fill_(1)

    with pytest.raises(jitlab.JitlabError, match="would write"):
        jitlab.check(f, (torch.ones(2),))
    assert not (tmp_path / "kept").exists()
