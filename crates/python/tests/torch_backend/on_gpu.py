"""Runs these tests on CUDA tensors, with all ranks on the first GPU. It needs no pytest.

Arguments keep only the tests that have one of them in their name or their module's.
"""

import importlib
import os
import sys
import time
import traceback
from collections import Counter
from unittest import SkipTest

TOPICS = """cuda graphs values work completion methods errors groups tools ddp training compile
    recovery"""
MODULES = [f"test_torch_{it}" for it in TOPICS.split()]


def outcome_of(test):
    try:
        test()
    except SkipTest:
        return "skipped"
    except Exception:  # noqa: BLE001 - the other tests go on
        traceback.print_exc()
        return "FAILED"
    return "passed"


def main():
    os.environ.setdefault("TEST_DEVICE", "cuda:0")
    outcomes = Counter()
    for module in MODULES:
        for name, test in vars(importlib.import_module(module)).items():
            if name.startswith("test_") and any(
                word in f"{module}.{name}" for word in sys.argv[1:] or [""]
            ):
                start = time.monotonic()
                outcomes[outcome := outcome_of(test)] += 1
                print(f"{outcome:7} {time.monotonic() - start:5.1f} s  {name}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return int("FAILED" in outcomes or not outcomes)


if __name__ == "__main__":
    sys.exit(main())
