"""Modules to export, made from a `forward` alone."""

from torch import nn
from torch.export import Dim

BATCH = {"x": {0: Dim("batch")}}


def module(forward):
    return type("Net", (nn.Module,), {"forward": forward})()
