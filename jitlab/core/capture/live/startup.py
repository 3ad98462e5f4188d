"""These read what the records of the disk caches and of precompiled code leave out."""

import inspect
import weakref

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.live.frame_names import show
from jitlab.core.source.locations import last_line_of, locate, start_of
from jitlab.core.torch_api import dynamo, frames
from jitlab.core.torch_api.cache_records import SWITCHES, settings_behind


def find_settings_behind(compiled: CompileLog) -> None:
    """Only now are the `options` of `torch.compile` in force."""
    lookup = compiled.cache.lookups[-1].lookup
    values = {name: dynamo.setting(name) for name in settings_behind(lookup.reason)}
    if len(values) > 1:
        lookup.settings = [name for name, value in values.items() if value is not None]
    for value in values.values():
        for each in value if isinstance(value, list | tuple) else [value]:
            function = each if inspect.isfunction(each) else getattr(type(each), "__call__", None)  # noqa: B004
            if inspect.isfunction(function) and not lookup.location:
                lookup.location = locate([start_of(function.__code__)])
                compiled.frame.keep_source([function.__code__])


def find_switches(compiled: CompileLog) -> None:
    compiled.cache.switched_off = [n for n, on in SWITCHES.items() if dynamo.setting(n) != on]


def read_precompile_settings(compiled: CompileLog) -> None:
    if compiled.precompiled == "made":
        compiled.settings.backend = dynamo.backend_name(frames.precompiling_backend())
    compiled.settings.config = {n: show(value) for n, value in dynamo.changed_config().items()}


def read_precompiled_code(compiled: CompileLog) -> None:
    """A function that is being loaded shows its code only once its guards are built."""
    frame = compiled.frame
    if frame.code is None and (code := frames.precompiled_code()):
        frame.code, frame.last_line, frame.name = weakref.ref(code), last_line_of(code), ""
        frame.class_name = code.co_qualname.rpartition("<locals>.")[2].rpartition(".")[0]
        frame.stack = (*frame.stack, start_of(code))
        if compiled.precompiled == "made":  # The source of loaded code may have changed since.
            frame.keep_source([code])
