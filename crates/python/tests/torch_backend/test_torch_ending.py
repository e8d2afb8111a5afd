"""A last call on which the ranks disagree fails the process."""

import harness
import pytest


@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", "pass"])
def test_ranks_that_disagree_on_the_last_root_fail(ending, tmp_path):
    script = """
        import os, sys, torch, torch.distributed as dist, allfold.torch
        rank = int(os.environ["RANK"])
        dist.init_process_group("allfold", f"file://{sys.argv[1]}/file", rank=rank, world_size=2)
        dist.broadcast(torch.zeros(2), src=rank)
        exec(sys.argv[2])
    """
    with harness.started(script, 2, tmp_path, ending) as job:
        ends = harness.outputs(job)
    assert any(status and "root 0" in error and "root 1" in error for status, _, error in ends), (
        ends
    )
