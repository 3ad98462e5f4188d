"""Runs a script in this process as `python` would, from its `__main__` to its exit handlers."""

import atexit
import builtins
import pkgutil
import runpy
import sys
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType

INTERRUPTED = 130


def execute(argv: list[str], is_module: bool, explain: Callable[[BaseException], None]) -> int:
    """Run the main code, and return its exit status. `explain` sees an error before it is shown."""
    try:
        _run_main(argv, is_module)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        explain(error)
        _print_traceback(error)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def shut_down() -> None:
    """Wait for the script's threads and run its `atexit` handlers, which may yet compile."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except KeyboardInterrupt as error:
        _print_traceback(error)
    atexit._run_exitfuncs()


def _run_main(argv: list[str], is_module: bool) -> None:
    # `runpy.run_path` would put jitlab's `__main__` back, under threads and handlers that use it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.argv, path = list(argv), Path(argv[0]).absolute()
    is_archive = not is_module and pkgutil.get_importer(str(path)) is not None
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_module else path.resolve().parent)
    if is_archive:
        sys.path[: not sys.flags.safe_path] = [str(path)]
    if is_module or is_archive:
        name = argv[0] if is_module else "__main__"
        runpy._run_module_as_main(name, alter_argv=is_module)  # type: ignore[attr-defined]
        return
    if path.suffix == ".pyc":
        main.__loader__ = SourcelessFileLoader("__main__", str(path))
        code = main.__loader__.get_code("__main__")
    else:
        main.__loader__ = SourceFileLoader("__main__", str(path))
        code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    vars(main).update(__file__=str(path), __cached__=None)
    assert code is not None
    exec(code, vars(main))


def _print_traceback(error: BaseException) -> None:
    """Print a traceback from the script's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
    sys.excepthook(type(error), error.with_traceback(frames), frames)
