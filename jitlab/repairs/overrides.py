"""`override`: a repair of an installed library, made in the running process alone."""

import hashlib
import importlib
import sys

from jitlab.core.errors import UsageError
from jitlab.core.source.edits import Text
from jitlab.core.source.patches import patched, read_patch
from jitlab.repairs import live_code


def override(module: str, digest: str, patch: str) -> None:
    """Give the loaded functions of a library's `module` the changes in `patch`. No file is edited.

    `fix` writes such calls. `digest` is that of the source on which it tried the patch, and any
    other source is refused.
    """
    text = Text.read(importlib.import_module(module).__file__ or "")
    if _digest(text) != digest:
        raise UsageError(
            f"The source of `{module}` has changed since this override was made, so it was not "
            "applied. Take it out, and run `fix` again."
        )
    for name, hunks in read_patch(patch).items():
        text = patched(text, hunks, name)
    live_code.install(text)


def override_code(new: Text) -> str:
    """The call of `override` that gives a library's file the text `new`."""
    old = Text.read(new.file)
    loaded = {name: getattr(each, "__dict__", {}) for name, each in list(sys.modules.items())}
    module = next(name for name, names in loaded.items() if names.get("__file__") == new.file)
    lines = old.diff(new, context=1).split("\n")[2:]
    patch = "\n".join([f"--- {module}", f"+++ {module}", *lines])
    literal = patch.replace("\\", "\\\\").replace("'''", "\\'\\'\\'")
    return f"jitlab.repairs.override({module!r}, {_digest(old)!r}, '''\\\n{literal}''')"


def _digest(text: Text) -> str:
    return hashlib.sha256(text.code.encode()).hexdigest()[:16]
