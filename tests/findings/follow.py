"""Follows a finding's first remedy from its data alone, as a user would from its words."""

import ast
import contextlib
import importlib
import pkgutil
from types import SimpleNamespace
from unittest import mock

from jitlab.core.source.edits import Splice, Text
from jitlab.experiments.fix.problem import Problem
from jitlab.experiments.fix.rewrites import names, operators


def has_data(remedy):
    return any([remedy.settings, remedy.options, remedy.assignments, remedy.edits, remedy.rewrite])


def may_lead_with_data(remedies):
    """For a record's remedies, which are a list or else a function of the facts."""
    try:
        first = next(iter(remedies(None) if callable(remedies) else remedies), None)
    except AttributeError:  # It has asked for a fact.
        return True
    return first is not None and has_data(first)


def edited(text, remedy):
    """The source of `text` with the remedy's edits, its preamble and its assignments."""
    splices = set()
    for edit in remedy.edits:
        *whole, last = edit.old.encode().split(b"\n")
        line = edit.location.line
        rest = "\n".join(text.typed.split("\n")[line - 1 :]).encode()[edit.column :]
        assert rest.startswith(edit.old.encode()), edit
        end = (line + len(whole), len(last) + (0 if whole else edit.column))
        splices.add(Splice((line, edit.column), end, edit.new))
    if remedy.edits and remedy.preamble:
        first = min(splices).start[0]
        top = next(each for each in text.tree.body if each.end_lineno >= first)
        splices.add(text.before(top, remedy.preamble))
    for name, code in remedy.assignments.items():
        made = next(each for each in text.tree.body if name.partition(".")[0] in names.bound(each))
        splices.add(text.before(text.tree.body[text.tree.body.index(made) + 1], f"{name} = {code}"))
    return text.edited(splices).typed


class _Problem(Problem):
    def text_of(self, file):
        return Text.read(file)

    @property
    def home(self):
        return Text.read(self.finding.location.file)


def rewritten(finding, name):
    """The source after the rewrite `name`, and the settings that come with it."""
    module, function = name.split(".")
    rewrite = getattr(
        importlib.import_module(f"jitlab.experiments.fix.rewrites.{module}"), function
    )
    trial = SimpleNamespace(state=SimpleNamespace(objects={}))
    runner = SimpleNamespace(program=SimpleNamespace(scope={}), trial=trial)
    # With no call to run again, the operator at fault is the one that the finding names.
    with mock.patch.object(operators, "faulty_operator", lambda *_: finding):
        [text] = next(iter(rewrite(_Problem(finding, None, runner)))).change.texts.values()
    return text.typed


@contextlib.contextmanager
def settings_of(remedy):
    import torch

    scope = {"torch": torch}
    if remedy.settings:
        exec(remedy.preamble, scope)
    with contextlib.ExitStack() as stack:
        for name, code in remedy.settings.items():
            owner, _, key = name.rpartition(".")
            config, value = pkgutil.resolve_name(owner), eval(code, scope)
            if hasattr(config, "patch"):
                stack.enter_context(config.patch({key: value}))
            else:
                stack.callback(setattr, config, key, getattr(config, key))
                setattr(config, key, value)
        yield


def flags_of(remedy):
    """The remedy's options, as `%%jit` takes them."""
    flags = []
    for name, code in remedy.options.items():
        flag, value = name.replace("_", "-"), ast.literal_eval(code)
        is_switch = isinstance(value, bool)
        flags.append(f"--{'' if value else 'no-'}{flag}" if is_switch else f"--{flag} {value}")
    return " ".join(flags)
