"""The data model and its JSON form. It imports no torch."""

from jitlab.core.report.base import Location, Phase, Shape, Source
from jitlab.core.report.causes import Cause, Condition, Cost, Experiment, Operand, Remedy
from jitlab.core.report.graphs import Graph, Node, Saved, Stage, Symbol
from jitlab.core.report.guards import Guard, GuardFailure, LimitHit, Recompile, Why
from jitlab.core.report.hooks import CustomFunction, Hook
from jitlab.core.report.kernels import Kernel
from jitlab.core.report.measurements import Bench, Check, Profile
from jitlab.core.report.problems import Break, CompilerWarning, EagerCode, Failure, StaleCode
from jitlab.core.report.report import Environment, Evidence, Finding, LeftAlone, Report, TargetInfo

__all__ = [
    "Bench", "Break", "Cause", "Check", "CompilerWarning", "Condition", "Cost", "CustomFunction",
    "EagerCode", "Environment", "Evidence", "Experiment", "Failure", "Finding", "Graph", "Guard",
    "GuardFailure", "Hook", "Kernel", "LeftAlone", "LimitHit", "Location", "Node", "Operand",
    "Phase", "Profile", "Recompile", "Remedy", "Report", "Saved", "Shape", "Source", "Stage",
    "StaleCode", "Symbol", "TargetInfo", "Why",
]  # fmt: skip
