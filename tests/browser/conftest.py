"""A real browser, and a real JupyterLab with its own settings and folders."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
import time
import uuid
from importlib.metadata import version
from pathlib import Path

import pytest

playwright = pytest.importorskip("playwright.sync_api")
nbformat = pytest.importorskip("nbformat")

PATIENCE_MS = 150_000
playwright.expect.set_options(timeout=PATIENCE_MS)
# Colab's old versions bring extensions that do these on any page that has their outputs.
OLD_FAULTS = {
    ("ipywidgets", "7."): "Module @jupyter-widgets/base, version ^1.2.0 is not registered",
    ("plotly", "5."): "/dist/maplibre-gl.css",
}
EXCUSED = [text for (name, major), text in OLD_FAULTS.items() if version(name).startswith(major)]


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.browser)


@pytest.fixture(scope="module")
def browser():
    # Playwright runs an event loop in this thread, so it must not outlive these tests.
    with playwright.sync_playwright() as driver:
        if firefox := os.environ.get("JITLAB_TEST_FIREFOX"):
            yield driver.firefox.launch(channel="moz-firefox", executable_path=firefox)
        else:
            installed = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
            yield driver.chromium.launch(executable_path=next(filter(None, installed), None))


def lacks_property(error, name):
    """Whether an error is of reading `name` from nothing, in Chromium's words or in Firefox's."""
    return f"(reading '{name}')" in error or f'access property "{name}"' in error


@contextlib.contextmanager
def watched_page(browser, **options):
    """A page whose console must stay free of errors, and which must ask no other host."""
    context = browser.new_context(**{"viewport": {"width": 1400, "height": 1100}, **options})
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()
    page.problems = []

    def note(problem):
        if not any(text in problem for text in EXCUSED):
            page.problems.append(problem)

    def log(message):
        if message.type == "error":
            note(f"{message.text} at {message.location['url']}")

    def crash(error):
        text = error.stack or str(error)
        # ipywidgets' own extension throws, sooner or later, on a notebook that has no kernel.
        if not (lacks_property(text, "kernel") and "jupyterlab-manager" in text):
            note(text)

    def request(request):
        if not request.url.startswith(("http://127.0.0.1:", "blob:", "data:", "file:")):
            note(f"asked for {request.url}")

    page.on("console", log)
    page.on("pageerror", crash)
    page.on("request", request)
    yield page
    problems = list(page.problems)
    context.close()
    assert problems == []


@pytest.fixture
def export(browser, tmp_path):
    """Opens a report's HTML export with the network off."""
    with contextlib.ExitStack() as pages:

        def open_export(report, **options):
            path = tmp_path / "run é.html"
            report.save(path)
            page = pages.enter_context(watched_page(browser, offline=True, **options))
            page.goto(path.as_uri())
            return page

        yield open_export


class Server:
    def __init__(self, home, app, disabled, python=sys.executable, settings=""):
        self.root = home / "work"
        self.root.mkdir()
        self.app, self.token = app, secrets.token_hex(16)
        config = home / "config"
        (config / "labconfig").mkdir(parents=True)
        (config / "jupyter_server_config.py").write_text(textwrap.dedent(settings))
        off = dict.fromkeys(disabled, True)
        (config / "labconfig/page_config.json").write_text(json.dumps({"disabledExtensions": off}))
        # JupyterLab would otherwise lay a question about its news feed over the page.
        news = config / "lab/user-settings/@jupyterlab/apputils-extension"
        news.mkdir(parents=True)
        (news / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        folders = {
            "JUPYTER_CONFIG_DIR": config,
            "JUPYTER_DATA_DIR": home / "data",
            "JUPYTER_RUNTIME_DIR": home / "runtime",
            "IPYTHONDIR": home / "ipython",
        }
        options = [
            "--no-browser",
            "--allow-root",
            "--expose-app-in-browser",
            "--ip=127.0.0.1",
            "--port=0",
            f"--IdentityProvider.token={self.token}",
            f"--ServerApp.root_dir={self.root}",
            "--LabApp.extension_manager=readonly",
        ]
        log = home / "server.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [python, "-m", app, *options],
                cwd=self.root,
                env=os.environ | {name: str(path) for name, path in folders.items()},
                stdout=output,
                stderr=output,
            )
        while "is running at" not in log.read_text():
            assert self.process.poll() is None, log.read_text()
            time.sleep(0.2)
        [info] = (home / "runtime").glob("jpserver-*.json")
        self.url = json.loads(info.read_text())["url"]


class Lab:
    """One browser tab of JupyterLab or Notebook 7."""

    def __init__(self, server, page):
        self.server, self.page = server, page

    def write(self, *cells):
        sources = (textwrap.dedent(cell).strip("\n") for cell in cells)
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        path = self.server.root / f"{uuid.uuid4().hex[:8]}.ipynb"
        nbformat.write(notebook, path)
        return path

    def visit(self, path=""):
        fresh = f"lab/workspaces/{uuid.uuid4().hex[:8]}/tree"
        route = fresh if self.server.app == "jupyterlab" else "notebooks"
        self.page.goto(f"{self.server.url}{route}/{path}?token={self.server.token}")
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => {})")

    def open(self, path):
        self.path = path
        self.visit(path.name)
        self.wait_for_kernel()

    def reload(self):
        """Reload the page with the notebook in front, once the server has the layout."""
        self.select(self.page.evaluate("panel.content.activeCellIndex"))
        name = self.page.url.split("/workspaces/")[1].split("/")[0]
        url = f"{self.server.url}lab/api/workspaces/{name}?token={self.server.token}"
        shown = self.page.evaluate("[...jupyterapp.shell.widgets('main')].length")
        for _ in range(PATIENCE_MS // 200):
            layout = self.page.request.get(url).json()["data"].get("layout-restorer:data", {})
            main = layout.get("main", {})
            in_front = main.get("current") == f"notebook:{self.path.name}"
            if in_front and len(main["dock"]["widgets"]) == shown:
                break
            self.page.wait_for_timeout(200)
        else:
            raise AssertionError(f"The saved layout is not the page's: {layout}")
        self.page.reload()
        self.wait_for_kernel()

    def wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status === 'idle'")
        # JupyterLab opens the file in its address last, and so brings it to the front once more.
        playwright.expect(self.page.locator(".jp-mod-restoring")).to_have_count(0)
        self.page.evaluate("void (window.panel = jupyterapp.shell.currentWidget)")

    def command(self, name, **arguments):
        script = "async ([name, args]) => void await jupyterapp.commands.execute(name, args)"
        self.page.evaluate(script, [name, arguments])

    def open_with_no_kernel(self, name):
        """JupyterLab 4.4's command takes no preference for that."""
        script = """async path => {
            jupyterapp.docRegistry.getKernelPreference = () => ({ shouldStart: false })
            await jupyterapp.commands.execute("docmanager:open", { path })
            delete jupyterapp.docRegistry.getKernelPreference
        }"""
        self.page.evaluate(script, name)

    def select(self, index):
        self.page.evaluate("jupyterapp.shell.activateById(panel.id)")
        self.page.evaluate("index => { panel.content.activeCellIndex = index }", index)

    def run(self, *indexes):
        for index in indexes:
            self.select(index)
            self.command("notebook:run-cell")
            errors = [each for each in self.cells()[index]["outputs"] if "traceback" in each]
            assert errors == []

    def add(self, source):
        """Append a cell, and return its index."""
        cell = {"cell_type": "code", "source": textwrap.dedent(source).strip("\n")}
        self.page.evaluate("cell => void panel.model.sharedModel.addCell(cell)", cell)
        return len(self.cells()) - 1

    def execute(self, source):
        """Run code in a new cell, and return that cell's index."""
        index = self.add(source)
        self.run(index)
        return index

    def cells(self):
        return self.page.evaluate("panel.model.toJSON().cells")

    def cell(self, index):
        """A cell, scrolled to: JupyterLab draws only those in view."""
        self.page.evaluate("index => panel.content.scrollToItem(index)", index)
        # JupyterLab 4.4 may leave a new cell undrawn until the next scroll, if it needed none.
        self.page.evaluate("panel.content.update()")
        return self.page.locator(f".jp-Notebook:visible [data-windowed-list-index='{index}']")

    def inspector(self, index):
        return self.cell(index).locator("jitlab-inspector")

    def save(self):
        self.page.evaluate("panel.context.save()")
        return nbformat.read(self.path, as_version=4)


@pytest.fixture(scope="module")
def start_lab(browser, tmp_path_factory):
    with contextlib.ExitStack() as started:

        def start(app="jupyterlab", disabled=(), python=sys.executable, settings=""):
            server = Server(tmp_path_factory.mktemp("jupyter"), app, disabled, python, settings)
            started.callback(server.process.wait)
            started.callback(server.process.terminate)
            return Lab(server, started.enter_context(watched_page(browser)))

        yield start
