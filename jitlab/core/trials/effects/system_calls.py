"""Stops writes, removals, connections and new processes.

Python announces nearly all of them to an audit hook. The rest are intercepted where they are
called: writes to what is open already, and the writers of native libraries.
"""

import contextlib
import functools
import importlib
import os
import re
import socket
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from jitlab.core.source.locations import is_library
from jitlab.core.trials.effects.guard import Guard, current, intercepted, over_users_code, untraced
from jitlab.core.trials.effects.origin import Origin, is_within, origin_of, was_given
from jitlab.core.trials.state.children import Named

Judge = Callable[..., str | None]
"""Gets the guard and the arguments. It says what they would do, or None if that is harmless."""

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")


def _on_path(verb: str, *positions: int) -> Judge:
    def judge(guard: Guard, *args: Any) -> str | None:
        paths = (args[n] for n in positions if n < len(args))
        harmed = (each for each in paths if not _is_harmless(guard, each))
        return next((f"{verb} {_shown(each)}" for each in harmed), None)

    return judge


def _always(action: str) -> Judge:
    return lambda *_: action


def _shown(path: Any) -> str:
    return "an open file" if isinstance(path, int) else f"`{os.fsdecode(path)}`"


def _is_harmless(guard: Guard, path: Any) -> bool:
    """Whether `path` is a terminal, a buffer in memory, or a library's own cache."""
    if isinstance(path, int):
        return path in (1, 2) or stat.S_ISCHR(os.fstat(path).st_mode)
    if not isinstance(path, str | bytes | os.PathLike):
        return True  # It is a Python file, and opening or using that is guarded.
    real, frame = os.path.realpath(os.fsdecode(path)), sys._getframe()
    if real == os.devnull:
        return True
    if origin_of(frame) is not Origin.LIBRARY:
        return False
    caches = [*guard.scratch_paths, *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    is_cache = any(is_within(real, os.path.realpath(folder)) for folder in caches)
    is_cache |= not {".cache", "Caches", "__pycache__"}.isdisjoint(real.split(os.sep))  # noqa: PTH206
    return is_cache and not was_given(real, frame)


def _open(guard: Guard, path: Any, mode: Any, flags: int) -> str | None:
    return _on_path("write", 0)(guard, path) if flags & _WRITING else None


def _map_shared(guard: Guard, path: Any, is_shared: Any, *_: Any) -> str | None:
    return _on_path("write", 0)(guard, path) if is_shared else None


def _make_folder(guard: Guard, path: Any, *_: Any) -> str | None:
    return None if os.path.exists(path) else _on_path("create", 0)(guard, path)  # noqa: PTH110


def _temporary(guard: Guard, path: Any) -> None:
    path = os.fsdecode(path)
    if os.path.dirname(path) == tempfile.gettempdir():  # noqa: PTH120
        guard.scratch_paths.append(path)


def _database(guard: Guard, name: Any, *_: Any) -> str | None:
    return None if name in (None, "", ":memory:") else f"connect to the database {_shown(name)}"


def _signal(guard: Guard, process: int, _: int) -> str | None:
    return None if process == os.getpid() else "signal another process"


def _send(guard: Guard, connection: socket.socket, *_: Any) -> str | None:
    # An event loop wakes itself through a pair of sockets with no name.
    is_local = connection.family == socket.AF_UNIX and not connection.getsockname()
    return None if is_local and not connection.getpeername() else "send data over a socket"


def _open_native(guard: Guard, path: Any, mode: str | None, *_: Any) -> str | None:
    return None if mode in (None, "r", "rb", "read") else _on_path("write", 0)(guard, path)


def _open_sound(guard: Guard, sound: Any, path: Any, *_: Any) -> str | None:
    return None if sound.mode == "r" else _on_path("write", 0)(guard, path)


_PROCESS = _always("start a process")
_EVENTS: dict[str, Judge] = {
    "open": _open,
    "os.mkdir": _make_folder,
    "os.rename": _on_path("rename", 0, 1),
    **dict.fromkeys(["os.remove", "os.rmdir", "shutil.rmtree"], _on_path("remove", 0)),
    **dict.fromkeys(["os.link", "os.symlink"], _on_path("create", 1)),
    **dict.fromkeys(
        ["os.truncate", "os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"],
        _on_path("change", 0),
    ),
    **dict.fromkeys(["tempfile.mkstemp", "tempfile.mkdtemp"], _temporary),
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"], _PROCESS),
    **dict.fromkeys(["os.fork", "os.forkpty"], _PROCESS),
    **dict.fromkeys(["os.kill", "os.killpg"], _signal),
    **dict.fromkeys(["socket.connect", "socket.bind"], _always("open a socket")),
    **dict.fromkeys(["socket.sendto", "socket.sendmsg"], _always("send data over a socket")),
    "sqlite3.connect": _database,
}
_WRITTEN_BY_POLARS = ("avro", "csv", "ipc", "ipc_stream", "json", "ndjson", "parquet")
_UNANNOUNCED: dict[str, Judge] = {
    **dict.fromkeys(["os:write", "os:pwrite", "os:writev"], _on_path("write", 0)),
    **dict.fromkeys(["os:mkfifo", "os:mknod"], _on_path("create", 0)),
    **dict.fromkeys(["socket:socket.send", "socket:socket.sendall", "ssl:SSLSocket.send"], _send),
    "multiprocessing.process:BaseProcess.start": _PROCESS,
    "torch._C:PyTorchFileWriter.__init__": _on_path("write", 1),
    "torch._C:ScriptModule.save": _on_path("write", 1),
    "torch._C:ScriptFunction.save": _on_path("write", 1),
    **dict.fromkeys(
        [
            "safetensors:serialize_file(tensor_dict, filename)",
            "safetensors.torch:serialize_file(tensor_dict, filename)",
            "safetensors.numpy:serialize_file(tensor_dict, filename)",
            "cv2:VideoWriter.__init__(self, filename)",
            "cv2:VideoWriter.open(self, filename)",
            "pyarrow.parquet.core:ParquetWriter.__init__(self, where)",
            "pyarrow.orc:ORCWriter.__init__(self, where)",
            "pyarrow.ipc:RecordBatchFileWriter.__init__(self, sink)",
            "pyarrow.ipc:RecordBatchStreamWriter.__init__(self, sink)",
            "pyarrow._feather:write_feather(table, dest)",
            "pyarrow._csv:write_csv(data, output_file)",
            "pyarrow.csv:write_csv(data, output_file)",
            "pyarrow._dataset:_filesystemdataset_write(data, base_dir)",
            "pyarrow.dataset:_filesystemdataset_write(data, base_dir)",
            *(f"polars:DataFrame.write_{form}(self, file)" for form in _WRITTEN_BY_POLARS),
            *(f"polars:LazyFrame.sink_{form}(self, path)" for form in _WRITTEN_BY_POLARS),
            "tokenizers:Tokenizer.save(self, path)",
        ],
        _on_path("write", 1),
    ),
    **dict.fromkeys(
        [
            "cv2:imwrite(filename)",
            "cv2:imwritemulti(filename)",
            "pyarrow:output_stream(source)",
            "pyarrow:create_memory_map(path)",
            "pyarrow._csv:CSVWriter(sink)",
            "pyarrow.csv:CSVWriter(sink)",
        ],
        _on_path("write", 0),
    ),
    **dict.fromkeys(["pyarrow:OSFile(path, mode)", "pyarrow:memory_map(path, mode)"], _open_native),
    "duckdb:connect(database)": _database,
    "torch:from_file(filename, shared)": _map_shared,
    "h5py._hl.files:make_fid": _open_native,
    "soundfile:SoundFile._open": _open_sound,
}
"""The functions that act without an audit event, each as "module:attribute".

The names in brackets are the first parameters, which a caller may give as keywords in any order.
"""
_PACKAGES = {name.partition(":")[0].partition(".")[0] for name in _UNANNOUNCED}
_after_import: list[Callable[[], None]] = []


@contextlib.contextmanager
def system_calls_stopped() -> Iterator[None]:
    _install_hook()
    waiting = dict(_UNANNOUNCED)
    with contextlib.ExitStack() as stack:

        def intercept_loaded() -> None:
            for name in list(waiting):
                if found := _loaded(name):
                    around = functools.partial(_judged_call, waiting.pop(name), _keywords(name))
                    stack.enter_context(intercepted(*found, around))

        intercept_loaded()
        _after_import.append(intercept_loaded)
        stack.callback(_after_import.remove, intercept_loaded)
        yield


def imported_writers(objects: dict[int, Named]) -> dict[int, Named]:
    """The native writers among `objects`. One that was imported by name passes no interception."""
    writers = (id(getattr(*found)) for found in map(_loaded, _UNANNOUNCED) if found)
    return {key: objects[key] for key in writers if key in objects}


def _loaded(name: str) -> tuple[Any, str] | None:
    module, _, path = name.partition("(")[0].partition(":")
    *owners, attribute = path.split(".")
    owner = sys.modules.get(module)
    for each in owners:
        owner = getattr(owner, each, None)
    return (owner, attribute) if owner is not None and hasattr(owner, attribute) else None


def _keywords(name: str) -> list[str]:
    return re.findall(r"\w+", name.partition("(")[2])


def _judged_call(
    judge: Judge, keywords: list[str], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    _stop_if_harmful(judge, (*args, *map(kwargs.get, keywords[len(args) :]), *kwargs.values()))
    return original(*args, **kwargs)


def _stop_if_harmful(judge: Judge, args: tuple[Any, ...]) -> None:
    if (guard := over_users_code()) and (action := judge(guard, *args)):
        guard.stop(action)


@functools.cache
def _install_hook() -> None:
    """Python cannot remove an audit hook. Outside a trial this one returns at once."""
    watched = frozenset({*_EVENTS, "import", "exec"})

    @untraced
    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in watched and (guard := current()):
            if event == "import":
                _import_writer(args[0])
            elif event == "exec":
                _stop_users_import(guard, args[0])
            else:
                _stop_if_harmful(_EVENTS[event], args)

    sys.addaudithook(hook)


def _import_writer(module: str) -> None:
    """Finish the import of a package with native writers now, so that they can be intercepted."""
    if module.partition(".")[0] in _PACKAGES - {"torch"} and _after_import:
        intercept_loaded = _after_import.pop()
        try:
            importlib.import_module(module)
            intercept_loaded()
        finally:
            _after_import.append(intercept_loaded)


def _stop_users_import(guard: Guard, code: Any) -> None:
    """No snapshot has the state of a module that is not loaded yet."""
    importer = sys._getframe(2)
    if importer.f_code.co_filename.startswith("<frozen importlib") and not is_library(
        code.co_filename
    ):
        while importer.f_back and importer.f_code.co_filename.startswith("<frozen importlib"):
            importer = importer.f_back
        if origin_of(importer) is Origin.USER:
            guard.stop(f"run `{code.co_filename}`, which has not been imported yet")
