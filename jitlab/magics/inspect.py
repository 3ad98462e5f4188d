"""`%jit_inspect`."""

import re
from pathlib import Path
from typing import Any

from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand
from IPython.display import display

from jitlab.core.errors import UsageError, unknown


@magics_class
class InspectMagics(Magics):
    @line_magic
    @no_var_expand
    def jit_inspect(self, line: str) -> None:
        """Show the inspector for a target, a report or a saved file.

        With no argument, it shows the latest `%%jit` cell. A `.pt2` file from `torch.export.save`
        can run code when it is opened, so it needs `--trust`.

        Examples::

            %jit_inspect step
            %jit_inspect reports[0]
            %jit_inspect runs/monday.json
        """
        from jitlab.core.loading import report_of

        text, trusts = re.subn(r"^--trust\s+|\s+--trust$", "", line.strip())
        display(report_of(self._subject(text), trust=bool(trusts)))

    def _subject(self, text: str) -> Any:
        """A variable wins over a file of the same name, and a file over any other expression."""
        assert self.shell is not None
        if not text:
            return None
        if text in self.shell.user_ns:
            return self.shell.user_ns[text]
        if (path := Path(text).expanduser()).exists():
            return path
        if text.isidentifier():
            names = [name for name in self.shell.user_ns if not name.startswith("_")]
            raise unknown("name", text, names)
        try:
            return self.shell.ev(text)
        except (SyntaxError, NameError, AttributeError) as error:
            message = f"There is no file {text!r}, and as Python it fails: {error}"
            raise UsageError(message) from None
