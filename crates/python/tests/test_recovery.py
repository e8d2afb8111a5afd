"""Shrinking and growing."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import allfold
import harness
import numpy as np
import pytest
from allfold import sim


def sum_of_ranks(comm):
    comm.all_reduce(total := np.array([comm.rank]))
    return int(total[0])


def test_a_shrink_leaves_out_the_ranks_that_are_named():
    def play(comm):
        assert (comm.last_common_call, comm.newcomers, comm.is_newcomer) == (None, [], False)
        comm.barrier()
        sum_of_ranks(comm)
        sim.sleep(10 if comm.rank == 1 else 1)
        if comm.rank != 1:
            for wrong in [4], [-1]:
                with pytest.raises(allfold.InvalidArgumentError):
                    comm.shrink(without=wrong)
            comm = comm.shrink(without=[1], name="rest")
            return comm.name, comm.job_ranks, comm.last_common_call, sum_of_ranks(comm)

    expected = ("rest", [0, 2, 3], 2, 3)
    assert sim.run(play, 4).results == {0: expected, 1: None, 2: expected, 3: expected}


def test_a_with_block_ends_well_after_a_recovery_within_it():
    def play(comm):
        with comm:
            with pytest.raises(allfold.PeerLostError):
                sum_of_ranks(comm)
            return sum_of_ranks(comm.shrink())

    assert sim.run(play, 3, faults=[sim.Fault.crash(2)]).results == {0: 1, 1: 1}


def test_a_simulated_rank_restarts_as_a_newcomer():
    def play(comm):
        starts.append((comm.rank, comm.is_newcomer))
        if not comm.is_newcomer:
            with pytest.raises(allfold.PeerLostError):
                while True:
                    sum_of_ranks(comm)
            comm = comm.shrink().grow(1)
        return comm.rank, comm.newcomers, sum_of_ranks(comm)

    # Rank 0 stays away, so the ranks of the new job are not the first ones.
    faults = [sim.Fault.crash(0), sim.Fault.crash(2).lasting(1)]
    for seed in range(5):
        starts = []
        report = sim.run(play, 4, seed=seed, faults=faults)
        assert report.results == {rank: (rank - 1, [1], 3) for rank in (1, 2, 3)}
        assert report.stopped == [0] and starts[-1] == (1, True)
        assert report == sim.run(play, 4, seed=seed, faults=faults)


def test_a_simulated_newcomers_error_is_raised_and_one_that_nobody_admits_is_stopped():
    def play(comm, grows):
        assert not comm.is_newcomer, "it has no state"
        with pytest.raises(allfold.PeerLostError):
            comm.barrier()
        comm = comm.shrink()
        return comm.grow(1).size if grows else comm.size

    faults = [sim.Fault.crash(1).lasting(1)]
    with pytest.raises(AssertionError, match="it has no state") as caught:
        sim.run(lambda comm: play(comm, True), 3, faults=faults)
    assert "rank 1 of 3" in caught.value.__notes__[0]
    report = sim.run(lambda comm: play(comm, False), 3, faults=faults)
    assert (report.results, report.stopped) == ({0: 2, 2: 2}, [1])


def replace(comm, dying):
    if not comm.is_newcomer:
        with pytest.raises(allfold.PeerLostError):
            comm.barrier()
            if comm.rank == dying:
                os.kill(os.getpid(), signal.SIGKILL)
            comm.barrier()
        comm = comm.shrink().grow(1)
    total = sum_of_ranks(comm)
    if comm.is_newcomer:
        # The launcher would end it by now, had it not heard that it has joined.
        time.sleep(4)
    return comm.rank, comm.newcomers, total


def test_a_replacement_takes_the_place_of_rank_0_and_may_finish_last():
    assert harness.with_respawn(replace, 3, 0) == [(rank, [0], 3) for rank in range(3)]


def test_a_group_outlives_a_grow_that_fails_and_can_try_again(tmp_path):
    def play(comm):
        for wrong in 0, -1:
            with pytest.raises(allfold.InvalidArgumentError):
                comm.grow(wrong, store=tmp_path)
        with pytest.raises(allfold.StartupError, match="newcomers"):
            comm.grow(1, store=tmp_path, timeout=0.2)
        assert sum_of_ranks(comm) == 1
        joining = comm.rank == 0 and pool.submit(join)
        grown = comm.grow(1, store=tmp_path)
        return grown.newcomers, grown.is_newcomer, sum_of_ranks(grown), joining and joining.result()

    def join():
        comm = allfold.init(newcomer=True, store=tmp_path, timeout=harness.HANG_SECONDS)
        return comm.rank, comm.is_newcomer, sum_of_ranks(comm)

    with ThreadPoolExecutor(1) as pool:
        found = harness.on_threads(play, 2)
    assert found == [([2], False, 3, (2, True, 3)), ([2], False, 3, False)]


def interrupt_a_grow(comm, folder):
    def interrupt():
        # Rank 0 publishes its address once all members have come.
        while not os.listdir(folder):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt if comm.rank == 1 else allfold.AbortedError):
        if comm.rank == 1:
            threading.Thread(target=interrupt, daemon=True).start()
        comm.grow(1, store=folder)
    with pytest.raises(allfold.StartupError, match="newcomers"):
        comm.grow(1, store=folder, timeout=0.1)
    return sum_of_ranks(comm)


def test_ctrl_c_cancels_a_grow_on_all_ranks(tmp_path):
    assert harness.on_processes(interrupt_a_grow, 2, tmp_path) == [1, 1]
