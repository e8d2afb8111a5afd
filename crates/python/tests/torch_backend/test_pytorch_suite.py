"""PyTorch's own tests of a back end."""

import json
import subprocess
import sys
from pathlib import Path

import harness

SAMPLE = ["isend", "full_group_sum", "ddp_join", "test_gather", "ddp_hook_parity_allreduce"]


def passes(*names):
    command = [sys.executable, Path(__file__).with_name("pytorch_suite.py"), *names]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=900, check=True)
    outcomes = json.loads(output.stdout.splitlines()[-1])
    failures = [f"{name}: {it}" for name, it in outcomes.items() if it not in ("passed", "skipped")]
    assert not failures, "\n".join(failures)
    return list(outcomes.values()).count("passed")


def test_a_sample_of_pytorchs_suite():
    assert passes(*SAMPLE) >= 10


@harness.full
def test_all_of_pytorchs_suite():
    assert passes() >= 80
