"""An exported program or a package, as something to measure."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from jitlab.core.capture import export_reports
from jitlab.core.capture.packages import PackagedModel, read_archive
from jitlab.core.capture.parse import aoti_output
from jitlab.core.errors import UsageError, first_line
from jitlab.core.measure.shipped.contract import require_fit
from jitlab.core.measure.shipped.other_sizes import SizePlan
from jitlab.core.report.disk import FileError
from jitlab.core.torch_api import pt2
from jitlab.core.trials.subject import Options, Part, Subject, Variant, variable_name


class Shipped:
    """What was given: an `ExportedProgram`, a loaded package, or the path of either."""

    def __init__(self, given: Any) -> None:
        self.path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else None
        name = self.path.name if self.path else variable_name(given)
        self._model: PackagedModel | None = None
        self.unknown_source = ""
        """For a loaded package, why its sizes are not known."""
        if self.path:
            given = self._open(self.path)
        elif pt2.is_package(given):
            try:
                self._model = export_reports.model_behind(given)
            except UsageError as error:
                self.unknown_source = str(error)
        self.is_package = not isinstance(given, ExportedProgram)
        self.name = name or ("package" if self.is_package else "program")
        self.backend = "AOTInductor" if self.is_package else "export"
        self.run: Callable[..., Any] = given if self.is_package else given.module()
        self._keywords = pt2.keywords(given)
        self.report = export_reports.report_of_model(self._model) if self._model else None
        if not self.is_package:
            self.report = export_reports.report_of_shipped(given)
        self.export = self.report.graphs[0].export if self.report else None

    def _open(self, path: Path) -> Any:
        built = read_archive(path).built
        held: Sequence[Any] = built or export_reports.load_programs(path)
        if len(held) > 1:
            raise UsageError(f"{path} holds {len(held)} models. Load one of them, and give that.")
        if not built:
            return held[0]
        self._model = built[0]
        return self._load()

    def _load(self) -> Any:
        assert self.path is not None and self._model is not None
        try:
            return pt2.load_package(self.path, self._model.name)
        except RuntimeError as error:
            raise FileError(f"torch cannot load {self.path}: {first_line(error)}") from error

    def start_afresh(self) -> None:
        """Put back the buffers that a package has changed, by loading it again."""
        if self.is_package and self.path:
            self.run = self._load()

    def plan(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> SizePlan:
        return SizePlan(self.export, *pt2.flatten_call(args, kwargs or {}, self._keywords))

    def require_fit(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
        if set(kwargs or ()) != set(self._keywords):
            names = ", ".join(f"`{name}`" for name in self._keywords)
            raise UsageError(
                f"`{self.name}` takes its arguments as they were exported: "
                + (f"{names} by keyword, and any others by position." if names else "by position.")
            )
        if self._model and self.export:
            leaves, _ = pt2.flatten_call(args, kwargs or {}, self._keywords)
            require_fit(self.name, aoti_output.read_inputs(self._model.code), self.export, leaves)


class ShippedSubject(Subject):
    """It is compiled once and for all, so every way to run it is the same."""

    is_shipped = True

    def __init__(
        self,
        shipped: Shipped,
        against: Callable[..., Any] | None,
        backward: bool,
        allow_effects: bool,
    ) -> None:
        if backward:
            raise UsageError(f"`{shipped.name}` is for inference, and has no backward to measure.")
        if against is None:
            raise UsageError(
                f"`{shipped.name}` has no eager form of its own. Name the model that it was "
                "exported from: `against=model`."
            )
        super().__init__(shipped.run, against, allow_effects)
        self.shipped, self.name = shipped, shipped.name
        self.parts = [Part(self.name, {"backend": shipped.backend})]
        self.is_compiled = True
        # It has no backward, so its source must not pay for one either.
        self._scratch.enter_context(torch.no_grad())

    def require_fit(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
        self.shipped.require_fit(args, kwargs)

    def as_written(self) -> Variant:
        return Variant(self.backend, self.fn)

    def variant(self, options: Options) -> Variant:
        return self.as_written()

    def whole(self, options: Options) -> Variant:
        raise UsageError(f"`{self.name}` is compiled already, so it takes no `backends`.")


def subject_for(
    fn: Any, against: Callable[..., Any] | None, backward: bool, allow_effects: bool
) -> Subject:
    if export_reports.is_shipped(fn):
        return ShippedSubject(Shipped(fn), against, backward, allow_effects)
    return Subject(fn, against, allow_effects)
