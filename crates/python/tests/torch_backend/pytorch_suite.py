"""Runs PyTorch's own tests of a back end, from the installed package, and prints the outcomes."""

import importlib
import json
import multiprocessing
import os
import unittest
from concurrent.futures import ProcessPoolExecutor

os.environ.update(BACKEND="allfold", WORLD_SIZE="8", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import allfold.torch  # noqa: F401 - registers the back end
from torch.testing._internal.common_distributed import DistTestCases

# The suite reads the variables and this table as it is imported.
for feature in ["gpu", "cuda", "ddp", "subgroup"]:
    DistTestCases.backend_feature[feature].add("allfold")
distributed_test = importlib.import_module("torch.testing._internal.distributed.distributed_test")

FORKING = multiprocessing.get_context("fork")
AT_ONCE = 3  # The tests mostly sleep.


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Spawned ranks would each import torch again.
        self._start_processes(FORKING.Process)

    @property
    def world_size(self):
        return int(os.environ["WORLD_SIZE"])


def outcome_of(name):
    # The tests of subgroups skip themselves with fewer ranks.
    os.environ["WORLD_SIZE"] = "8" if "group" in name.replace("full_group", "") else "3"
    Suite.setUpClass()
    Suite(name).run(result := unittest.TestResult())
    if failures := result.failures + result.errors:
        return failures[0][1]
    return "skipped" if result.skipped else "passed"


if __name__ == "__main__":
    names = unittest.defaultTestLoader.getTestCaseNames(Suite)
    with ProcessPoolExecutor(AT_ONCE, FORKING) as pool:
        outcomes = dict(zip(names, pool.map(outcome_of, names)))
    print(json.dumps(outcomes))
