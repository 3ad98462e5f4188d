"""Whose doing an effect is, as the running stack shows it."""

import enum
import functools
import os
import re
import sysconfig
from collections.abc import Iterator
from types import FrameType

from jitlab.core.source.locations import is_generated, is_jitlab, is_library
from jitlab.core.torch_api import dynamo

_MACHINERY = re.compile(
    r"^<frozen importlib|/(triton|ipykernel|jupyter_client)/|"
    r"/torch/(_dynamo/(?!eval_frame|external_utils)|_inductor/|_logging/|multiprocessing/|"
    r"utils/(cpp_extension|data/(dataloader|_utils/)))"
)
"""Imports, the compiler, the kernel's output, and the processes of a `DataLoader`."""
_CALLS_THE_USER = ("run_the_call", "_run_the_call")
"""These frames of jitlab's stand for the user, who may have handed over a library's function."""


class Origin(enum.Enum):
    USER = enum.auto()
    """The user's code, by itself or through Python's standard library."""
    LIBRARY = enum.auto()
    """An installed package, which the user's code has called."""
    MACHINERY = enum.auto()


def origin_of(frame: FrameType) -> Origin:
    if dynamo.current_compile_id():  # A backend or a pass of the user's is part of the compiler.
        return Origin.MACHINERY
    origin = Origin.USER
    for each in _outwards(frame):
        file = each.f_code.co_filename
        if _is_users(each):
            return origin
        if _is_machinery(file):
            break
        if _is_installed(file):
            origin = Origin.LIBRARY
    return Origin.MACHINERY


def was_given(path: str, frame: FrameType) -> bool:
    """Whether the user's code has handed `path`, or a folder above it, to the running library."""
    for each in _outwards(frame):
        if each.f_back and _is_users(each.f_back):
            given = [*each.f_locals.values()]
            given += [part for value in given if type(value) is tuple for part in value]
            given += [part for value in given if type(value) is dict for part in value.values()]
            places = (value for value in given if isinstance(value, str | os.PathLike) and value)
            return any(is_within(path, os.path.realpath(place)) for place in places)
    return False


def is_within(path: str, folder: str) -> bool:
    return f"{path}{os.sep}".startswith(f"{folder}{os.sep}")


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not is_library(file) or (frame.f_code.co_name in _CALLS_THE_USER and is_jitlab(file))


@functools.cache
def _is_machinery(file: str) -> bool:
    if is_jitlab(file):
        return not file.startswith(os.path.dirname(__file__))  # noqa: PTH120
    return bool(_MACHINERY.search(file))


@functools.cache
def _is_installed(file: str) -> bool:
    is_pythons = file.startswith(("<", sysconfig.get_path("stdlib"))) and "-packages" not in file
    return not (is_pythons or is_jitlab(file) or is_generated(file))
