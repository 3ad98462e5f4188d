"""The inspector as an ipywidgets widget. The drawing is done in `labextension/`."""

import functools
import gzip
import weakref
from collections.abc import Callable
from typing import Any

import anywidget
import msgspec
import traitlets
from IPython.core.getipython import get_ipython
from IPython.utils.capture import capture_output

from jitlab.core.errors import UsageError
from jitlab.core.feed import Feed, feed_of
from jitlab.core.loading import report_of
from jitlab.core.report import Evidence, Report
from jitlab.core.report.experiments import EditedFile
from jitlab.core.report.redaction import without_elements
from jitlab.widgets import snapshot
from jitlab.widgets.progress import progress_sent_to

_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
_MEASURING_MAGICS = {
    "bench": "jit_bench",
    "profile": "jit_profile",
    "check": "jit_check",
    "tune": "jit_tune",
}


class _Bundle(anywidget.AnyWidget):
    """The widget that carries the view's code, gzipped, for all the inspectors of a kernel."""

    _esm = "export default {}"
    code = traitlets.Bytes().tag(sync=True)


@functools.cache
def _cached_bundle() -> _Bundle:
    return _Bundle(code=gzip.compress(snapshot.script("view.js").encode(), compresslevel=6))


def _bundle() -> _Bundle:
    if _cached_bundle().comm is None:  # `Widget.close_all()` closes it too.
        _cached_bundle.cache_clear()
    return _cached_bundle()


class Inspector(anywidget.AnyWidget):
    """A widget that follows a report while its targets live. It does not keep them alive."""

    bundle = anywidget.WidgetTrait().tag(sync=True)
    output = traitlets.Dict().tag(sync=True)
    overflow = traitlets.Unicode().tag(sync=True)
    """The packed report, when it is too large to be part of `output`."""
    live = traitlets.Bool().tag(sync=True)

    def __init__(self, report: Report, opening: Evidence | None = None) -> None:
        self._opening = opening
        self._forms: dict[str, Any] = {}
        self._whole = ""
        """The packed report with the numbers that its stored form hides, if that hides any."""
        self._feed: Callable[[], Feed | None] = lambda: None
        self._esm = snapshot.script("widget.js")
        # A layout is a widget too, and one of its own would outlive `close`.
        super().__init__(bundle=_bundle(), layout=_bundle().layout)
        self._show(report)
        self.on_msg(self._answer)
        if feed := feed_of(report):
            self._follow(feed)

    def _follow(self, feed: Feed) -> None:
        if (shell := get_ipython()) and shell.extension_manager:
            # The IPython extension is what publishes a feed's news after each cell.
            shell.extension_manager.load_extension("jitlab")
        self._feed = weakref.ref(feed)
        self.live = True
        weakref.finalize(feed, setattr, self, "live", False).atexit = False

        # The function that unsubscribes refers to the feed, so only the feed may hold it.
        def update(report: Report) -> None:
            if self.comm is None:
                unsubscribe()
            else:
                self._show(report)

        unsubscribe = feed.subscribe(update)

    def _show(self, report: Report) -> None:
        stored = without_elements(report)
        packed = snapshot.pack(stored)
        self._forms = snapshot.output(stored, packed, self.model_id, self._opening)
        # Only an update need carry the static forms. Saved widget state would store them twice.
        sent = self._forms.keys() if self.output else [snapshot.MIME_TYPE]
        with self.hold_sync():
            self.output = {form: self._forms[form] for form in sent}
            self.overflow = packed if len(packed) > snapshot.STORED_LIMIT else ""
        self._whole = "" if stored is report else snapshot.pack(report)
        self._send_whole()

    def _send_whole(self) -> None:
        """A notebook may store any trait, but it stores no message."""
        if self._whole:
            self.send({"whole": self._whole})

    def _answer(self, _widget: object, request: dict[str, Any], _buffers: object) -> None:
        """Several requests may wait at once, so a reply has the `id` of its own."""
        if "id" not in request:
            self._send_whole()
            return
        text = error = ""
        try:
            if "measure" in request:
                self._measure(request)
            else:
                text = _apply(request)
        except UsageError as refusal:
            error = str(refusal)
        except (Exception, KeyboardInterrupt) as failure:
            error = f"{type(failure).__name__}: {failure}"
        self.send({"id": request["id"], "text": text, "error": error})

    def _measure(self, request: dict[str, str]) -> None:
        """Measure the Timing tab's call, or try fixes."""
        feed, shell = self._feed(), get_ipython()
        if feed is None or shell is None:
            raise UsageError("This report's targets are gone. Run their cell again.")

        def tell(text: str) -> None:
            self.send({"id": request["id"], "progress": text})

        with capture_output(), progress_sent_to(tell):
            if request["measure"] == "fix" and feed.repair:
                result = feed.repair()
            else:
                magic = _MEASURING_MAGICS[request["measure"]]
                result = shell.run_line_magic(magic, f"-o {request['call']}")
        feed.attach(result)

    def close(self) -> None:
        super().close()
        self._forms, self._whole, self.output, self.overflow = {}, "", {}, ""

    def __repr__(self) -> str:
        return str(self._forms.get("text/plain", "A closed inspector"))

    _ipython_display_ = None  # That of ipywidgets 7 would leave out all forms but the widget.

    def _repr_mimebundle_(self, **_: Any) -> Any:
        forms = self.forms()
        return (forms, metadata) if (metadata := host_metadata()) else forms

    def forms(self) -> dict[str, Any]:
        if self.comm is None:
            return {"text/plain": repr(self)}
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {**self._forms, _WIDGET_MIME_TYPE: view}


def _apply(request: dict[str, Any]) -> str:
    from jitlab.widgets.apply.load import load  # Showing a saved report must not import torch.
    from jitlab.widgets.apply.merge import merge

    if "merge" in request:
        return merge(msgspec.convert(request["merge"], EditedFile), request["present"])
    return load(msgspec.convert(request["load"], list[EditedFile]))


def host_metadata() -> dict[str, Any]:
    """What anywidget gives with each output: in Colab, the widget manager that can draw it."""
    _, metadata = _bundle()._repr_mimebundle_() or (None, {})
    return metadata


def inspect(subject: Any = None, *, trust: bool = False) -> Inspector:
    """The inspector for a target, a `Report`, an `ExportedProgram`, or a report's or `.pt2` path.

    With no argument, it shows the latest `%%jit` cell. `trust` lets torch unpickle a saved program.
    """
    return Inspector(report_of(subject, trust))


_shown_by_cell: dict[str, tuple[str, list[Inspector]]] = {}
"""For each cell id, the request that last ran it and the inspectors that this displayed."""


def output_for(report: Report, opening: Evidence | None) -> dict[str, Any]:
    """A new inspector's output. It is closed when a later run of its cell displays another."""
    inspector = Inspector(report, opening)
    shell: Any = get_ipython()
    request = shell.kernel.get_parent()
    if cell_id := request.get("metadata", {}).get("cellId"):
        run = request["header"]["msg_id"]
        earlier_run, shown = _shown_by_cell.get(cell_id, (run, []))
        if earlier_run != run:
            while shown:
                shown.pop().close()
        _shown_by_cell[cell_id] = (run, [*shown, inspector])
    return inspector.forms()
