"""`jitlab run`.

The report is finished after the script's threads and `atexit` handlers, or with `--check`,
`--bench` or `--fix`, after its main code. The status is the script's, or 2 if that is 0 and the
report cannot be written.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from jitlab.cli import as_python
from jitlab.core.errors import UsageError
from jitlab.core.loading import with_workers, workers_folder
from jitlab.core.record_script import WORKERS_VARIABLE, Recorder
from jitlab.core.report import Report
from jitlab.core.report.disk import FileError
from jitlab.core.report.files import of_this_rank
from jitlab.core.source.patches import patch_in
from jitlab.widgets import summary
from jitlab.widgets.findings import findings_text, openable
from jitlab.widgets.markup import printable
from jitlab.widgets.units import count

_FORMS = (".json", ".json.gz", ".html")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("jitlab-run.json"),
        help="a .json, .json.gz or .html file, or a folder (default: %(default)s); under torchrun, "
        "each rank writes to a folder of that name",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="then compare the script's first calls into compiled code with eager",
    )
    parser.add_argument("--bench", action="store_true", help="then time those calls beside eager")
    parser.add_argument(
        "--fix",
        action="store_true",
        help="then try fixes on the calls that the script has made into compiled code; writes a "
        ".patch file beside the report, and changes no other",
    )
    parser.add_argument("--patch", metavar="FILE", help="as --fix, but judge only this diff")
    parser.add_argument(
        "--allow-effects",
        action="store_true",
        help="let --check, --bench and --fix repeat the calls' writes and other effects",
    )
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as `python -m`")
    parser.add_argument("script", nargs=argparse.PARSER, help="the script, then its own arguments")
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> int:
    """The exit status is the script's own, or 2 if that is 0 and its report is lost."""
    argv = arguments.script[arguments.script[0] == "--" :]
    script, start, process = Path(argv[0]).absolute(), Path.cwd(), os.getpid()
    if not arguments.module and not script.exists():
        raise UsageError(f"There is no script {argv[0]}.")
    given = patch_in(arguments.patch) if arguments.patch else None
    arguments.fix |= given is not None
    if arguments.fix and (arguments.module or of_this_rank(Report()).environment.rank is not None):
        raise UsageError("`--fix` takes a script's file, in one process: no `-m` and no torchrun.")
    output = _destination(arguments.output)
    workers = workers_folder(output)
    # A path that cannot be written should not cost a whole run.
    of_this_rank(Report(title=script.name)).save(output)

    replays = arguments.check or arguments.bench or arguments.fix
    recorder = Recorder(script.name, workers, output, keeps_calls=replays)
    with _recording_workers(workers):
        status = as_python.execute(argv, arguments.module, recorder.explain)
        if not replays:  # The trials need a Python that is not shutting down.
            as_python.shut_down()
    if os.getpid() != process:  # The script has forked, and its child has come to the end too.
        return status
    recorder.stop()
    try:
        report = with_workers(recorder.report(), workers)
        recorder.file.finish(report)
        if (arguments.check or arguments.bench) and status != as_python.INTERRUPTED:
            from jitlab.cli.replays import measure_script

            results = measure_script(script.name, recorder.calls, arguments)
            report = with_workers(recorder.report(results=results), workers)
            report.save(output)
        if arguments.fix and status != as_python.INTERRUPTED:
            from jitlab.cli.replays import repair_script

            patch = output.with_name(f"{output.name.partition('.')[0]}.patch")
            report.repair = repair_script(
                script, recorder.calls, report, patch, start, arguments.allow_effects, given
            )
            report.save(output)
    except KeyboardInterrupt:
        return as_python.INTERRUPTED
    except FileError as error:
        print(printable(f"jitlab: {error}"), file=sys.stderr)
        return status or 2
    said = f"jitlab: saved {output} ({', '.join(summary.facts(report))})"
    if others := len(list(workers.glob("process_*.json"))):
        said += f", and {count(others, 'worker report')} in {workers.name}"
    with contextlib.chdir(start) if start.is_dir() else contextlib.nullcontext():
        # One write, so that the lines of several ranks do not mix.
        sys.stderr.write(printable("\n".join([said, *_findings(report, output), ""])))
    return status


def _findings(report: Report, output: Path) -> Iterator[str]:
    """The ranks of a job mostly find the same, so only the first prints its findings."""
    if not report.findings:
        return
    if of_this_rank(Report()).environment.rank:
        found = count(len(report.findings), "finding")
        yield f"This rank has {found}. `jitlab show {output.parent}` compares the ranks."
    else:
        yield findings_text(report.findings, openable)


@contextlib.contextmanager
def _recording_workers(folder: Path) -> Iterator[None]:
    """Have each Python that the block starts leave its report in `folder`, if it compiles."""
    try:
        for earlier in folder.glob("process_*.json*"):
            earlier.unlink()
    except OSError as error:
        raise FileError(f"Cannot clear {folder}: {error.strerror}.") from None
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ |= {WORKERS_VARIABLE: str(folder), "JITLAB_RUN_PREFIX": sys.prefix}
    try:
        yield
    finally:
        os.environ.pop("JITLAB_RUN_PREFIX", None)


def _destination(output: Path) -> Path:
    """The file to write. It is absolute, as the script may change directory."""
    output, rank = output.expanduser().absolute(), of_this_rank(Report()).environment.rank
    form = next((form for form in _FORMS if output.name.lower().endswith(form)), "")
    if form and rank is None:
        return output
    folder = output.with_name(output.name[: -len(form)]) if form else output
    return folder / f"rank_{rank or 0}{form or '.json'}"
