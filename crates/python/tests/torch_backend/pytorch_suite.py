"""Runs PyTorch's own tests of a back end, from the installed package, and prints their outcomes.

Arguments keep only the tests that have one of them in their name.
"""

import json
import multiprocessing
import os
import sys
import unittest
from concurrent.futures import ProcessPoolExecutor

os.environ.update(BACKEND="allfold", WORLD_SIZE="3", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

from torch.testing._internal.distributed import distributed_test

import allfold.torch  # noqa: F401 - registers the back end

FORKING = multiprocessing.get_context("fork")
AT_ONCE = 3  # The tests mostly sleep.


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Spawned ranks would each import torch again.
        self._start_processes(FORKING.Process)

    @property
    def world_size(self):
        return 8 if "subgroups" in self.id() else 3


def outcome_of(name):
    Suite.setUpClass()
    result = Suite(name).run(unittest.TestResult())
    if failures := result.failures + result.errors:
        return failures[0][1]
    return "skipped" if result.skipped else "passed"


if __name__ == "__main__":
    names = unittest.defaultTestLoader.getTestCaseNames(Suite)
    names = [name for name in names if any(word in name for word in sys.argv[1:] or [""])]
    with ProcessPoolExecutor(AT_ONCE, FORKING) as pool:
        outcomes = dict(zip(names, pool.map(outcome_of, names)))
    print(json.dumps(outcomes))
