"""What Dynamo tells of a frame that it skips, and the state in which it does."""

import logging
import sys
from typing import Any

from jitlab.core.torch_api import frames

LOGGER = "torch._dynamo.convert_frame"


def is_skip(record: logging.LogRecord) -> bool:
    return str(record.msg).startswith("skipping: ")


def read_skip(record: logging.LogRecord) -> tuple[str, str, str]:
    """The function's name, torch's reason, and the file."""
    assert isinstance(record.args, tuple)
    function, reason, file = map(str, record.args)
    return function, reason, file


def first_line() -> int:
    """Where the function that is being skipped starts."""
    return frames.offered_code().co_firstlineno


def dispatch_modes() -> list[str]:
    """The names of the active dispatch modes under which Dynamo compiles nothing."""
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    modes = _get_current_dispatch_mode_stack()
    names = (
        type(each).__name__
        for each in modes
        if not (each.is_infra_mode() or each.ignore_compile_internals())
    )
    return [name.lstrip("_") for name in names]


def is_disabled() -> bool:
    from torch._dynamo import config

    return bool(config.disable)


def backends() -> dict[int, Any]:
    """The backend of each wrapper that `torch.compile` has made since the last reset, by id."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    return dict(module.cached_backends) if module else {}
