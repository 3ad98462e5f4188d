"""The `jitlab` command."""

import argparse
import sys
from collections.abc import Sequence

from jitlab.cli import lab, reports, run
from jitlab.core.errors import JitlabError
from jitlab.widgets.markup import printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jitlab", description="Compiler Explorer for torch.compile, inside Jupyter."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example: {example}",
            allow_abbrev=False,
        )

    lab.add_arguments(
        command(
            "lab", "Open JupyterLab on a copy of the teaching notebooks.", "jitlab lab --port 9000"
        )
    )
    run.add_arguments(
        command(
            "run", "Run a script and record what it compiles.", "jitlab run train.py --epochs 1"
        )
    )
    reports.add_show_arguments(
        command(
            "show",
            "Print a report's findings, hold them to a baseline, or write it as HTML.",
            "jitlab show run.json --baseline compile-baseline.json",
        )
    )
    reports.add_diff_arguments(
        command("diff", "Print what changed between two reports.", "jitlab diff old.json new.json")
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 2 for a request that cannot be carried out."""
    parser = _parser()
    arguments, others = parser.parse_known_args(argv)
    if "jupyter" in arguments:
        arguments.jupyter = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        status: int = arguments.command(arguments)
    except JitlabError as error:
        print(printable(f"jitlab: {error}"), file=sys.stderr)
        return 2
    return status
