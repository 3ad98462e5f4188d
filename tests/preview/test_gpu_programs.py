"""Forms of program that only a GPU gets, generated without one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

MATRIX = 512 * 512 * 4


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    own = dict.fromkeys(caches, str(tmp_path_factory.mktemp("gpu")))
    finished = subprocess.run(
        [sys.executable, Path(__file__).with_name("gpu_programs.py")],
        env=os.environ | own | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


@pytest.mark.parametrize("source", ["", " from a log"])
def test_each_node_goes_to_the_kernel_that_computes_it(found, source):
    def nodes(case):
        return [kernel[1] for kernel in found[case + source]]

    assert nodes("users") == [["sin"], ["triton_kernel_wrapper_mutation"], ["mm"], ["relu"]]
    assert nodes("partitions") == [["mm"], ["sin"], ["apart"], ["mm_1"], ["cos"]]
    softmax, *rest = nodes("multi")
    assert ("div" in softmax, rest) == (True, [["mm"], ["relu"]])
    assert found["multi" + source][0][0] == "multi_kernel_0"


def test_costs_go_with_the_nodes(found):
    def matrices(case):
        return [round(kernel[2] / MATRIX) for kernel in found[case]]

    sin, _, *rest = matrices("users")
    assert (sin, rest) == (2, [3, 2])
    assert matrices("partitions") == [3, 2, 2, 3, 2]
    assert matrices("multi") == [2, 3, 2]


def test_a_template_counts_its_products(found):
    ((_, nodes, _, flops),) = found["template"]
    assert nodes == ["mm", "relu"]
    assert flops == pytest.approx(2 * 512**3, rel=0.01)


def test_an_edit_of_the_users_own_kernel_builds(found):
    assert re.search(r"\.entry add(_0)?\(", found["edited"])  # torch 2.16 numbers the function too.
    assert "mul.f32" in found["edited"]
