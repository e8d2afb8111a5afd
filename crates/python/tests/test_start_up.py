"""Joining a job: an interrupted `init`, a store that hangs, and the job's id."""

import threading
from concurrent.futures import ThreadPoolExecutor

import allfold
import harness
import pytest


def test_an_interrupted_init_can_be_retried_while_another_rank_waits():
    script = """
        import os, signal, allfold
        if os.environ["RANK"] == "2":
            input()
        else:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            for _ in range(2):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.2)
                    allfold.init()
                except KeyboardInterrupt:
                    print("interrupted")
        print(allfold.init().size)
    """
    with harness.started(script, 3) as job:
        assert [it.stdout.readline() for it in job[:2] * 2] == ["interrupted\n"] * 4
        print(file=job[2].stdin, flush=True)
        assert [process.stdout.readline() for process in job] == ["3\n"] * 3


def test_a_store_that_hangs_does_not_outlast_the_timeout():
    class Stuck(threading.Event):
        def get(self, key):
            self.wait()

    store = Stuck()
    with pytest.raises(allfold.Error, match="does not answer"):
        allfold.init(rank=1, size=2, store=store, timeout=0.2)
    store.set()


def test_jobs_with_different_ids_do_not_mix():
    def join(rank, job_id):
        with allfold.init(rank=rank, size=2, address=address, token="a", job_id=job_id) as comm:
            return comm.size

    address = f"127.0.0.1:{harness.free_port()}"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(join, 0, "ours")
        with pytest.raises(allfold.Error, match="ALLFOLD_JOB_ID=theirs"):
            join(1, "theirs")
        assert (join(1, "ours"), first.result()) == (2, 2)
