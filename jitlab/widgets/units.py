"""Numbers as people read them."""


def seconds(value: float) -> str:
    """Three significant figures in the nearest unit: "1.9 s", "412 µs"."""
    if value >= 999.5:
        return f"{value:,.0f} s"
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if value >= size * 0.9995:
            return f"{value / size:.3g} {unit}"
    return f"{value / 1e-9:.3g} ns"


def nbytes(value: float) -> str:
    """Three significant figures in decimal units: "512 B", "1.05 MB"."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if value >= size * 0.9995:
            return f"{value / size:.3g} {unit}"
    return f"{value:.0f} B"


def count(number: int, noun: str) -> str:
    """A number with its noun: "1 graph", "1,200 guards"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
