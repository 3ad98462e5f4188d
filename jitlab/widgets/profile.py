"""How a `Profile` shows itself."""

import textwrap

from jitlab.core.report import Profile
from jitlab.core.report.measurements import ProfileRow
from jitlab.widgets.measured import Sheet, Table
from jitlab.widgets.static import CODE_LIMIT
from jitlab.widgets.units import count, nbytes, seconds

_ROWS, _LINES = 30, 40
_HEADER = ["", "kind", "phase", "time", "share", "calls", "bytes (est.)", "FLOPs (est.)", "lines"]


def text(profile: Profile) -> str:
    return _sheet(profile).text()


def mimebundle(profile: Profile) -> dict[str, str]:
    return _sheet(profile).mimebundle()


def _sheet(profile: Profile) -> Sheet:
    headline = (
        f"`{profile.target}` with {profile.backend}{', forward and backward,' * profile.backward} "
        f"takes {seconds(profile.unprofiled_s)} a call on {profile.device}; "
        f"eager takes {seconds(profile.eager_s)}."
    )
    sheet = Sheet(headline, "")
    rest = profile.kernels[_ROWS:]
    rows = [_row(row) for row in profile.rows if not any(row is each for each in rest)]
    for name, some in ((count(len(rest), "more row"), rest), ("total, as profiled", profile.rows)):
        if some:
            time_s, share = sum(row.time_s for row in some), sum(row.share for row in some)
            rows.append([name, "", "", seconds(time_s), f"{share:.0%}", "", "", "", ""])
    sheet.blocks += [Table(_HEADER, rows), _lines(profile)]
    sheet.add_small_print(profile.caveats, profile.notes)
    room = CODE_LIMIT
    for row in profile.kernels[:_ROWS]:
        if row.code and (room := room - len(row.code)) >= 0:
            sheet.listings.append((f"{row.name} ({row.phase})", row.code))
    return sheet


def _row(row: ProfileRow) -> list[str]:
    lines = [str(line) for line in sorted({location.line for location in row.locations})]
    return [
        row.name if len(row.name) <= 48 else f"{row.name[:40]}…{row.name[-7:]}",
        "" if row.kind == row.name else row.kind,
        row.phase or "",
        seconds(row.time_s),
        f"{row.share:.1%}",
        f"{row.calls:g}",
        nbytes(row.nbytes) if row.nbytes else "",
        nbytes(row.flops).removesuffix("B").strip() if row.flops else "",
        textwrap.shorten(", ".join(lines), 30, placeholder=" …"),
    ]


def _lines(profile: Profile) -> Table:
    slowest = sorted(profile.lines, key=lambda line: -max(line.eager_s, line.compiled_s))[:_LINES]
    rows = [
        [
            str(line.location),
            seconds(line.eager_s),
            seconds(line.compiled_s) if line.compiled_s else "",
            textwrap.shorten(line.source, 70, placeholder=" …"),
        ]
        for line in profile.lines
        if line in slowest
    ]
    return Table(["line", "eager", "compiled", "source"], rows)
