"""The statements that make a new process compile as this one does: settings, and replaced parts."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from jitlab.core.torch_api import dynamo, extensions
from jitlab.core.torch_api.options import settings_of
from jitlab.core.trials.subject import Options
from jitlab.experiments.reduce.carry import Carrier
from jitlab.experiments.reduce.definitions import Unwritable
from jitlab.experiments.reduce.users_code import holds_users_code

_PRECISIONS = {
    "backends": "none",
    "backends.cuda.matmul": "none",
    "backends.cudnn.conv": "tf32",
    "backends.cudnn.rnn": "tf32",
    "backends.mkldnn.matmul": "none",
    "backends.mkldnn.conv": "none",
    "backends.mkldnn.rnn": "none",
}
"""Each owner of an `fp32_precision`, with its default."""


class Setup(NamedTuple):
    code: str
    what: str
    """A phrase for it."""
    kind: Literal["setting", "replacement", "comparison"] = "setting"
    """One for the "comparison" has no part in the fault, but lets it be seen."""


def of_process(carrier: Carrier, options: Options) -> list[Setup]:
    """One that cannot be written is left out, and `carrier` says so."""
    found = []
    for what, write in (*_replacements(carrier), *_settings(carrier, options)):
        try:
            found.append(write())
        except Unwritable as error:
            carrier.left_out.append(f"{what[0].upper()}{what[1:]} was left out. {error}")
    return found + [Setup(code, f"`{code}`") for code in _switches()]


def _settings(carrier: Carrier, options: Options) -> Iterator[tuple[str, Callable[[], Setup]]]:
    def write(name: str, value: Any) -> Setup:
        code = f"{name} = {carrier.spell(value)}"
        return Setup(code, f"`{code}`")

    for name, value in (dynamo.changed_config() | settings_of(options)).items():
        if "cache" not in name.rpartition(".")[2]:  # The trials have their own.
            yield f"the setting `{name}`", functools.partial(write, name, value)


def _switches() -> Iterator[str]:
    yield f"torch.set_num_threads({torch.get_num_threads()})"
    if (dtype := torch.get_default_dtype()) != torch.float32:
        yield f"torch.set_default_dtype({dtype})"
    if torch.are_deterministic_algorithms_enabled():
        yield "torch.use_deterministic_algorithms(True)"
    yield from _precisions()


def _precisions() -> Iterator[str]:
    """torch has an old and a new way to allow TF32, and refuses to read the old after the new."""
    try:
        old = torch.get_float32_matmul_precision()
    except RuntimeError:
        old = "highest"
    if old != "highest":
        yield f"torch.set_float32_matmul_precision({old!r})"
    for path, default in _PRECISIONS.items():
        now = operator.attrgetter(path)(torch).fp32_precision
        if now != default and (old == "highest" or not path.endswith("matmul")):
            yield f"torch.{path}.fp32_precision = {now!r}"


def _replacements(carrier: Carrier) -> Iterator[tuple[str, Callable[[], Setup]]]:
    """Each part of the compiler that the user has replaced."""
    for slot in list(extensions.slots()):
        if holds_users_code(slot.value) or extensions.home_of(slot):
            name = ".".join([slot.owner or slot.module, str(slot.key)])
            what = f"`{name}`" if slot.kind == "function" else f"the {slot.kind} of `{slot.key}`"
            yield what, functools.partial(_replacement, carrier, slot, what)


def _replacement(carrier: Carrier, slot: extensions.Slot, what: str) -> Setup:
    carrier.replaced = place = carrier.place_of(slot)
    try:
        if (home := extensions.home_of(slot)) and not holds_users_code(slot.value):
            code = f"{place} = {carrier.place_of(slot._replace(key=home))}"
        elif slot.kind == "lowering" and (registered := extensions.registered_lowering(slot.value)):
            function, keywords = registered
            register = carrier.spell(extensions.register_lowering())
            given = carrier.arguments([slot.key], keywords)
            code = f"{register}({given})({carrier.spell(function)})"
        else:
            code = f"{place} = {carrier.spell(slot.value)}"
    finally:
        carrier.replaced = ""
    return Setup(code, f"your replacement for {what}", "replacement")
