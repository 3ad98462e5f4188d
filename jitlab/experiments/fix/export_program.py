"""A call of `torch.export.export`, as a program whose result is held against the module's own."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes

from jitlab.core.capture.journal import Journal
from jitlab.core.capture.listener import listener
from jitlab.core.capture.parse.constraint_errors import suggested_fixes
from jitlab.core.errors import UsageError
from jitlab.core.measure.diagnosis.export_draft import DRAFTING_OBSERVERS
from jitlab.core.observers import OBSERVERS
from jitlab.core.targets.target import Target
from jitlab.core.torch_api.exporting import ExportCall
from jitlab.core.trials.subject import Variant, variable_name
from jitlab.core.trials.trial import silence
from jitlab.experiments.fix.change import Candidate, Change
from jitlab.experiments.fix.programs import Program

EXPORT_OPTIONS = ("strict", "dynamic_shapes")
"""The arguments of `export` that a change may have as its options."""


class ExportProgram(Program):
    is_export = True

    def __init__(self, call: ExportCall, keywords: dict[str, Any]) -> None:
        """`keywords` are all those that `export` was given."""
        if not isinstance(call.module, torch.nn.Module):
            raise UsageError(f"`export` takes an `nn.Module`, not a {type(call.module).__name__}.")
        super().__init__(call.module, call.args, call.kwargs)
        self._export, self._has_grad = call, torch.is_grad_enabled()
        self._keywords = {k: v for k, v in keywords.items() if k not in ("mod", "args", "kwargs")}
        self._errors: list[tuple[Change, str]] = []
        self.subject.name = variable_name(call.module) or self.subject.name

    @property
    def targets(self) -> list[Target]:
        return []

    @property
    def scope(self) -> Any:
        return {self.subject.name: self._export.module}

    def real_report(self) -> None:
        return None

    def _variant(self, change: Change, quick: bool) -> tuple[Variant, list[Journal]]:
        # The first export also shows the obstacles behind the one at which it stops.
        journal = Journal(OBSERVERS if self._errors else DRAFTING_OBSERVERS)
        self._errors.append((change, ""))

        def export_and_call(*args: Any, **kwargs: Any) -> Any:
            keywords = self._keywords | change.options
            with contextlib.ExitStack() as stack:
                stack.enter_context(listener.recording_exports(journal, alone=True))
                stack.enter_context(torch.set_grad_enabled(self._has_grad))
                stack.enter_context(silence())
                try:
                    program = torch.export.export(self._export.module, args, kwargs, **keywords)
                except Exception as error:
                    self._errors.append((change, str(error)))
                    raise
            return program.module()(*args, **kwargs)

        return Variant("export", export_and_call), [journal]

    def other_arguments(self, change: Change, is_of_a_size: bool) -> Iterator[Candidate]:
        """What could be passed to `export` in the place of what `change` has come to."""
        keywords = self._keywords | change.options
        if keywords.get("strict") and not is_of_a_size:
            yield Candidate("Export with `strict=False`", Change(options={"strict": False}))
        error = next(text for tried, text in reversed(self._errors) if tried is change)
        shapes = keywords.get("dynamic_shapes")
        if (
            is_of_a_size
            and (fixes := suggested_fixes(error))
            and isinstance(shapes, dict | tuple | list)
        ):
            # torch's own reader trips over the hint that export adds to the message.
            message = error.partition("\n\nThe error above")[0]
            narrower = refine_dynamic_shapes_from_suggested_fixes(message, shapes)
            yield Candidate(
                f"Declare `{'; '.join(fixes)}`",
                Change(options={"dynamic_shapes": narrower}),
                "The program then takes fewer sizes than were declared.",
            )
