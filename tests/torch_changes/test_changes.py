"""Each record, local and private name that capture reads is taken from real torch in turn."""

import ast
import builtins
import contextlib
import functools
import inspect
import logging
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

import jitlab
from jitlab.cli import main
from jitlab.core.capture.assemble import compile_report
from jitlab.core.capture.live import observers
from jitlab.core.torch_api import frames
from jitlab.core.torch_api.trace_records import KINDS, OF_EXPORTS, TRACE_LOGGER

PACKAGE = Path(jitlab.__file__).parent
# Only a job of several processes logs the first, and only the reader of logs needs the second.
NOT_LIVE_HERE = {"optimize_ddp_split_graph", "describe_source"}
# Only precompiled code has this one.
NOT_LIVE_HERE |= {"fx_graph_bundled_cache_hit"}
# Only older logs have the first, and only exports need the rest.
NOT_LIVE_HERE |= {"after_post_grad_graph", *(name for kind in OF_EXPORTS for name in kind.value)}


def dishonest(programs, users, change, most=2):
    """The changes under which one of the first programs that they touch gets a wrong report."""
    return "\n".join(
        f"{thing} in {program.__name__}: {wrong}"
        for thing, using in users.items()
        for program in using[:most]
        if (wrong := programs.unowned_changes(program, functools.partial(change, thing)))
    )


def test_torch_as_it_is_leaves_no_gap_and_gives_steady_reports(programs):
    for program, usual in programs.runs.items():
        assert "capture-incomplete" not in usual.codes, usual.facts["gaps"]
        assert programs.unowned_changes(program, contextlib.nullcontext) == []
    codes = set().union(*(run.codes for run in programs.runs.values()))
    assert codes >= {"graph-break", "recompile", "compile-error", "hook-skipped", "hook-frozen"}


@contextlib.contextmanager
def editing_records(edit):
    """`edit(name, metadata)` gives the metadata that the listeners get."""

    def edited(logged):
        kind, fields = next(iter(logged.metadata.items()))
        logged.metadata = edit(fields["name"] if kind == "artifact" else kind, logged.metadata)
        return True

    logging.getLogger(TRACE_LOGGER).addFilter(edited)
    try:
        yield
    finally:
        logging.getLogger(TRACE_LOGGER).removeFilter(edited)


def renamed_record(old):
    return editing_records(lambda name, was: {"renamed": {}, **was} if name == old else was)


def test_a_renamed_record(programs):
    def spy(note):
        return editing_records(lambda name, was: note(name) or was)

    users = {name: using for name, using in programs.uses(spy).items() if name in KINDS}
    assert KINDS.keys() - users.keys() <= NOT_LIVE_HERE
    users.pop("describe_source")
    assert not (wrong := dishonest(programs, users, renamed_record, most=4)), wrong


def test_a_renamed_field(programs):
    class Spy(dict):
        def __getitem__(self, field):
            self.note((self.record, field))
            return super().__getitem__(field)

        def get(self, field, default=None):
            self.note((self.record, field))
            return super().get(field, default)

    def spy(note):
        def spying(was, record):
            spied = Spy(was)
            spied.note, spied.record = note, record
            return spied

        def edit(name, was):
            (kind, fields), *rest = was.items()
            if name in KINDS and kind != "artifact":
                return spying({kind: spying(fields, name), **dict(rest)}, None)
            return was

        return editing_records(edit)

    def renamed_field(thing):
        record, field = thing

        def edit(name, was):
            (kind, fields), *rest = was.items()
            if name == record:
                fields = {key: value for key, value in fields.items() if key != field}
            return {kind: fields, **{k: v for k, v in rest if (None, k) != thing}}

        return editing_records(edit)

    users = programs.uses(spy)
    assert {(None, "frame_id"), ("compilation_metrics", "fail_type")} <= users.keys()
    assert not (wrong := dishonest(programs, users, renamed_field, most=1)), wrong


@contextlib.contextmanager
def recompiled(module, qualname, change):
    """One of torch's functions runs as `change(code)`, be it nested in another."""
    outer, _, inner = qualname.partition(".<locals>.")
    function = inspect.unwrap(functools.reduce(getattr, outer.split("."), sys.modules[module]))
    code = function.__code__
    if inner:
        constants = (change(c) if getattr(c, "co_name", "") == inner else c for c in code.co_consts)
        function.__code__ = code.replace(co_consts=tuple(constants))
    else:
        function.__code__ = change(code)
    try:
        yield
    finally:
        function.__code__ = code


def renamed_local(thing):
    module, qualname, old = thing
    if old == "exc":  # torch passes it by keyword, so there it is jitlab's own word that changes.
        read = frames._local
        return patch.object(frames, "_local", lambda f, n: read(f, f"{n}_" if n == old else n))

    def rename(code):
        tables = ("co_varnames", "co_cellvars", "co_freevars")
        renamed = {t: tuple(f"{n}_" if n == old else n for n in getattr(code, t)) for t in tables}
        return code.replace(**renamed) if old else code.replace(co_name="renamed")

    return recompiled(module, qualname, rename)


def test_a_renamed_local_or_function(programs):
    def spy(note, read=frames._local):
        def local(frame, name):
            for each in (name, None):
                note((frame.f_globals["__name__"], frame.f_code.co_qualname, each))
            return read(frame, name)

        return patch.object(frames, "_local", local)

    users = programs.uses(spy)
    assert {"fw_module", "output", "locals"} <= {name for *_, name in users}
    assert not (wrong := dishonest(programs, users, renamed_local, most=1)), wrong


def is_private(module, name=""):
    return module.startswith("torch") and "._" in f"{module}.{name}".replace(".__", "")


def on_private_import(react, real=builtins.__import__):
    """Calls `react((module, name))` when jitlab, and not torch itself, imports a private name."""

    def importing(name, globals=None, locals=None, fromlist=(), level=0):
        if (globals or {}).get("__name__", "").startswith("jitlab."):
            for member in filter(functools.partial(is_private, name), fromlist or ()):
                react((name, member))
        return real(name, globals, locals, fromlist, level)

    return patch.object(builtins, "__import__", importing)


def test_a_missing_private_name(programs):
    def without(gone):
        def react(imported):
            if imported == gone:
                raise ImportError(f"cannot import name {gone[1]!r} from {gone[0]!r}")

        return on_private_import(react)

    users = programs.uses(on_private_import)
    assert {"install_guard", "set_code_exec_strategy"} <= {name for _, name in users}
    assert not (wrong := dishonest(programs, users, without, most=1)), wrong


def test_with_no_private_name_at_all_a_cell_still_runs():
    script = """
import builtins
def importing(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if (globals or {}).get("__name__", "").startswith("jitlab.") and name.startswith("torch"):
        if "._" in ".".join([name, *(fromlist or ())]):
            raise ImportError(name)
    return real(name, globals, locals, fromlist, level)
builtins.__import__ = importing
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext jitlab\\nimport torch")
cell = "%%jit --backend eager\\nnet = torch.nn.Tanh()\\nprint(net(torch.zeros(1)))"
for _ in range(2):
    shell.run_cell(cell).raise_error()
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout.count("tensor([0.])") == ran.stdout.count("[capture-incomplete]") == 2


def test_a_silenced_trace_is_no_clean_report(programs):
    silenced = functools.partial(patch.object, logging.getLogger(TRACE_LOGGER), "disabled", True)
    for program in list(programs.runs)[::3]:
        assert programs.run(program, silenced).codes == {"capture-incomplete"}


def test_without_the_checks_a_renamed_record_would_pass_unseen(programs):
    users = {"dynamo_graph_break_reason": list(programs.runs)[:1]}
    with patch.object(compile_report, "missing_parts", lambda *_: []):
        assert "/findings/0" in dishonest(programs, users, renamed_record)


@pytest.mark.parametrize(
    "change",
    [
        "logging.config.dictConfig({'version': 1})",
        "logging.getLogger('torch.__trace').addFilter(drop_breaks)",
    ],
)
def test_fail_on_does_not_pass_a_report_with_gaps(tmp_path, change):
    script, output = tmp_path / "script.py", str(tmp_path / "run.json")
    script.write_text(f"""
import logging.config, torch
drop_breaks = lambda logged: "graph_break_reason" not in str(logged.metadata.get("artifact"))
{change}
torch.compile(lambda x: (x + 1, print())[0] * 2, backend="eager")(torch.ones(1))
""")
    subprocess.run([sys.executable, "-m", "jitlab", "run", "-o", output, script], check=True)
    assert main(["show", output, "--fail-on", "graph-break"]) == 1
    assert main(["show", output]) == 0


def private_uses(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (a.name for a in node.names if is_private(node.module or "", a.name))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if is_private(alias.name))
        elif isinstance(node, ast.Attribute):
            yield from re.findall(r"^torch(?:\.\w+)*\._[A-Za-z]\w*$", ast.unparse(node))


def test_private_torch_is_named_in_three_places_only():
    allowed = ("core/torch_api/", "kernels/internals.py", "kernels/preview/")
    using = {
        str(file.relative_to(PACKAGE))
        for file in PACKAGE.rglob("*.py")
        if any(private_uses(ast.parse(file.read_text())))
    }
    assert "core/torch_api/dynamo.py" in using
    assert [file for file in using if not file.startswith(allowed)] == []


@pytest.mark.parametrize("field", ["stack_trace", "source"])
def test_a_renamed_note_on_the_nodes(programs, field):
    def blanked(module, read=observers.read_nodes):
        return {site: facts._replace(**{field: ""}) for site, facts in read(module).items()}

    change = functools.partial(patch.object, observers, "read_nodes", blanked)
    assert "capture-incomplete" in programs.run(next(iter(programs.runs)), change).codes
