"""The search for the first stage of the compiler that shows a fault."""

from collections.abc import Callable

STAGES = {"eager": "dynamo", "aot_eager": "aotautograd"}
"""The backends that stop early, the soonest first, each with the last stage that it runs."""


def sooner_backends(backend: object) -> list[str]:
    names = list(STAGES)
    return names[: names.index(backend)] if backend in names else names


def first_bad_stage(backend: object, fails: Callable[[str], bool]) -> str | None:
    """`backend` shows the fault. The stage is None if only its own kernels do."""
    first = next(filter(fails, sooner_backends(backend)), backend)
    return STAGES.get(first) if isinstance(first, str) else None
