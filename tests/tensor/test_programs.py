"""The examples and the checks against local torch, each with a controller of its own."""

import re

import pytest
from shell import EXAMPLES, REPO
from tensors.tools import assert_follows_one_process


@pytest.mark.parametrize("example", ["tensor_parallel.py", "pipeline.py"])
def test_an_example_matches_one_process(sh, example):
    assert_follows_one_process(sh.run("python", EXAMPLES / example, "--steps", 5).stdout, 5)


def test_a_sample_of_torchs_op_database(sh):
    output = sh.run("python", REPO / "scripts/tools/check_ops.py", "--every", 7, "--samples", 4).stdout
    assert int(re.search(r"(\d+) match", output)[1]) > 80
    assert " 0 wrong" in output


def test_random_programs_match_local_torch(sh):
    output = sh.run("python", REPO / "scripts/tools/check_programs.py", 300).stdout
    assert re.search(r"300 programs: \d+ match, \d+ refused, 0 obscure, 0 different", output)
