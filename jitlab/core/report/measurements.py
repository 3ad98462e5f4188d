"""The results of check, bench and profile."""

from jitlab.core.report.base import Shown


class Check(Shown):
    target: str


class Bench(Shown):
    target: str


class Profile(Shown):
    target: str
