"""Prints the catch rate and the false-alarm rate: `python -m benchmarks.faults`."""

import argparse
import collections
import math

import torch

from benchmarks.faults.suite import BEYOND_ROUNDING, Suite
from benchmarks.faults.training import MODELS
from jitlab.core.measure.correctness import compare_runs

DTYPES = ("float64", "float32", "float16", "bfloat16")
BANDS = ((0, 1), (1, 3), (3, BEYOND_ROUNDING), (BEYOND_ROUNDING, 100), (100, math.inf))


def tally(outcomes) -> str:
    counts = collections.Counter(outcomes)
    shown = ", ".join(f"{counts[each]} {each}" for each in ("mismatch", "inconclusive", "match"))
    return f"{counts.total()}: {shown}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--healthy", type=int, default=20, help="seeds for each model and dtype")
    parser.add_argument("--faulty", type=int, default=1, help="likewise, each with all its faults")
    parser.add_argument("--seed", type=int, default=1000, help="the first")
    parser.add_argument(
        "--as-large", action="store_true", help="judge as a large call is judged: float64 last"
    )
    options = parser.parse_args()
    if options.as_large:
        compare_runs.SMALL_CALL = 0
    healthy, planted, seed = [], [], options.seed
    for model in options.models:
        for dtype in options.dtypes:
            suite = Suite(model, getattr(torch, dtype), options.backend)
            checks = [suite.healthy(seed + n) for n in range(options.healthy)]
            faults = [each for n in range(options.faulty) for each in suite.faulty(seed + n)]
            beyond = [each for each in faults if each.ratio > BEYOND_ROUNDING]
            print(f"{model} {dtype}: healthy {tally(each.outcome for each in checks)};", end=" ")
            print(f"faults beyond rounding {tally(each.outcome for each in beyond)}")
            for n, check in enumerate(checks):
                if not check.ok:
                    print(
                        f"    seed {seed + n}:",
                        check.outcome,
                        *check.caveats[:1],
                        *(each.text for each in check.differences[:2]),
                    )
            for each in beyond:
                if each.outcome != "mismatch":
                    print("    missed:", each)
            healthy += checks
            planted += faults
            seed += 100
            del suite
            torch.compiler.reset()  # Every optimizer's `step` shares one limit on recompiles.
    print(f"\nHealthy calls {tally(each.outcome for each in healthy)}")
    beyond = [each for each in planted if each.ratio > BEYOND_ROUNDING]
    print(f"Faults beyond rounding {tally(each.outcome for each in beyond)}")
    for field in ("kind", "size", "shape"):
        for value in dict.fromkeys(getattr(each, field) for each in beyond):
            print(f"  {value} {tally(e.outcome for e in beyond if getattr(e, field) == value)}")
    print("All faults, by their size over the healthy error")
    for low, high in BANDS:
        print(f"  {low} to {high}", tally(e.outcome for e in planted if low < e.ratio <= high))


if __name__ == "__main__":
    main()
