"""Things that a program can affect, lines that affect them, and a look at all of them."""

import contextlib
import linecache
import textwrap

SET_UP = """\
import csv, ctypes, itertools, logging, os, queue, random, shutil, socket, sqlite3
import subprocess, sys, threading, time
from pathlib import Path
import matplotlib
matplotlib.use("agg")
import matplotlib.pyplot as plt
import numpy as np, pandas, torch
from safetensors.torch import save_file
from torch import nn

torch.manual_seed(0)
Path("old").write_text("old"), Path("folder").mkdir()
net = nn.Linear(2, 2)
log = open("log", "w")
write, pair, rows = log.write, (open("paired", "w"), 0), csv.writer(log)
descriptor = os.open("raw", os.O_CREAT | os.O_WRONLY)
database = sqlite3.connect("runs.db", isolation_level=None)
database.execute("create table runs (n)")
INSERT = "insert into runs values (1)"
server = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
server.bind("socket"), server.setblocking(False)
client = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
client.connect("socket")
jobs, done, count = queue.Queue(), threading.Event(), ctypes.c_int()
numbers, made = itertools.count(), (n for n in range(999))
batches = iter(torch.utils.data.DataLoader(range(999)))
kit = {"batches": [iter(range(999))]}
table = pandas.DataFrame({"loss": [1.0]})
logger = logging.Logger("training")
logger.addHandler(logging.FileHandler("records"))
figure, axes = plt.subplots(2)
"""
EFFECTS = {
    "append": "with open('old', 'a') as file: file.write('.')",
    "pathlib": "Path('new').write_text('new')",
    "remove": "Path('old').unlink(missing_ok=True)",
    "rename": "Path('old').exists() and os.replace('old', 'older')",
    "copy": "shutil.copy('log', 'copy')",
    "make a folder": "os.makedirs('runs/first', exist_ok=True)",
    "remove a tree": "shutil.rmtree('folder', ignore_errors=True)",
    "torch.save": "torch.save(1, 'one.pt')",
    "safetensors": "save_file(net.state_dict(), 'net.safetensors')",
    "NumPy": "np.ones(2).tofile('array')",
    "pandas": "table.to_csv('table.csv')",
    "a figure": "plt.Figure((1, 1)).savefig('plot.png')",
    "swallowed": "try:\n    open('new', 'w').close()\nexcept BaseException:\n    pass",
    "an open file": "print('.', file=log, flush=True)",
    "a method of a file": "write('.')",
    "a file in a tuple": "pair[0].write('.')",
    "a CSV writer": "rows.writerow([1])",
    "a descriptor": "os.write(descriptor, b'.')",
    "a new connection": "sqlite3.connect('runs.db', isolation_level=None).execute(INSERT)",
    "an open connection": "database.execute(INSERT)",
    "a new socket": "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'.', 'socket')",
    "an open socket": "client.send(b'.')",
    "a subprocess": "subprocess.run(['touch', 'touched'])",
    "a shell": "os.system('touch touched')",
    "a thread": "(t := threading.Thread(target=lambda: open('new', 'w'))).start(), t.join()",
    "a thread with a library's function": (
        "(t := threading.Thread(target=torch.save, args=(1, 'one.pt'))).start(), t.join()"
    ),
    "a queue": "jobs.put(1)",
    "an event": "done.set()",
    "ctypes": "count.value += 1",
    "an iterator": "next(numbers)",
    "a generator": "for _ in made: break",
    "a loader": "next(batches)",
    "an iterator in a container": "next(kit['batches'][0])",
}
HARMLESS = {
    "reading": "Path('runs.db').read_bytes(), os.listdir(), table['loss'].sum()",
    "a folder that exists": "os.makedirs('.', exist_ok=True)",
    "a buffer in memory": "import io\ntorch.save(net.state_dict(), io.BytesIO())",
    "the null device": "open(os.devnull, 'w').close()",
    "a log record": "logger.warning('step')",
    "pyplot": "plt.plot([1, 2]), plt.figure()",
    "axes": "axes[0].plot([1, 2])",
    "a data frame": "table.loc[len(table)] = 2.0",
    "an object that is not used": "if log.closed and jobs: next(made)",
    "a thread that ends": "(t := threading.Thread(target=torch.ones, args=(1,))).start(), t.join()",
    "a loader's workers": "list(torch.utils.data.DataLoader(range(2), num_workers=1))",
}
LOOK = """\
def look():
    import inspect, operator
    log.flush(), pair[0].flush()
    try:
        while True:
            received.append(server.recv(9))
    except BlockingIOError:
        pass
    paths = (each for each in Path().rglob("*") if each.name != "runs.db")
    return {
        "files": {str(each): each.is_file() and each.read_bytes() for each in paths},
        "rows": database.execute("select count(*) from runs").fetchall(),
        "received": len(received),
        "objects": (jobs.qsize(), done.is_set(), count.value, table["loss"].tolist()),
        "iterators": (
            repr(numbers),
            inspect.getgeneratorlocals(made).get("n"),
            batches._num_yielded,
            operator.length_hint(kit["batches"][0]),
        ),
        "plots": [[len(a.lines) for a in plt.figure(n).axes] for n in plt.get_fignums()],
        "net": {name: value.tolist() for name, value in net.state_dict().items()},
        "threads": sorted(t.name for t in threading.enumerate() if not t.daemon),
    }
def close():
    for each in (log, pair[0], database, server, client, logger.handlers[0]):
        each.close()
    os.close(descriptor), plt.close("all")
received = []
"""


class World(contextlib.AbstractContextManager):
    """The things, in the present folder."""

    def __init__(self, folder):
        self.folder, self.names = folder, {"__name__": "world"}
        exec(SET_UP + LOOK, self.names)
        self.look = self.names["look"]

    def step(self, lines):
        """A function that calls compiled code, and then has `lines` from its third line on."""
        self.names["compiled"] = self.names["torch"].compile(lambda x: x * 2, backend="eager")
        body = textwrap.indent(f"y = compiled(x)\n{lines}\nreturn y\n", "    ")
        source, file = f"def step(x):\n{body}", str(self.folder / "step.py")
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), self.names)
        return self.names["step"]

    def __exit__(self, *_):
        self.names["close"]()
