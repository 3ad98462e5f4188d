"""What a repaired program calls. `fix` writes these calls."""

from jitlab.repairs.constants import constant
from jitlab.repairs.containment import contained
from jitlab.repairs.overrides import override

__all__ = ["constant", "contained", "override"]
