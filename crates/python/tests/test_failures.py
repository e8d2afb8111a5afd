"""Real processes that disagree, die, raise, fork and are interrupted."""

import pickle
import signal
import time
from textwrap import dedent

import allfold
import harness
import numpy as np
import pytest

# The action's delay starts only once the main thread waits, and so lets go of the GIL.
WHEN_WAITING = dedent("""
    import sys, threading, time
    def when_waiting(action, *arguments):
        sys.setswitchinterval(1000)
        gate = threading.Lock()
        gate.acquire()
        def run():
            with gate:
                time.sleep(0.5)
            action(*arguments)
        threading.Thread(target=run).start()
        gate.release()
""")

SURVIVOR = """
    import sys, time, allfold, numpy
    comm = allfold.init()
    comm.barrier()
    print("ready")
    if comm.rank == 2:
        input()
        exec(sys.argv[1])
    try:
        while True:
            comm.all_reduce(numpy.ones(1000))
    except allfold.Error as error:
        print(type(error).__name__, error.blamed, error)
"""


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("import os; os.kill(os.getpid(), 9)", "PeerLostError"),
        ("1 / 0", "PeerLostError"),
        ("sys.exit()", "PeerLostError"),
        ("call = comm.duplicate().barrier_async(); 1 / 0", "PeerLostError"),
        ("with comm: 1 / 0", "AbortedError"),
    ],
)
def test_every_survivor_names_the_rank_that_ended(ending, error):
    with harness.started(SURVIVOR, 4, ending) as job:
        assert [process.stdout.readline() for process in job] == ["ready\n"] * 4
        print(file=job[2].stdin, flush=True)
        began = time.monotonic()
        ends = harness.outputs(job)
    for _, output, _ in [*ends[:2], ends[3]]:
        assert output.startswith(f"{error} (2,)") and "rank 2" in output, output
    assert time.monotonic() - began < 30, "a timeout found it"


def test_a_mismatch_names_the_rank_and_survives_pickling():
    def play(comm):
        with pytest.raises(allfold.MismatchError, match="rank 1.*998") as caught:
            comm.all_reduce(np.ones(998 if comm.rank == 1 else 1000))
        copy = pickle.loads(pickle.dumps(caught.value))
        raise copy

    with pytest.raises(allfold.MismatchError) as caught:
        harness.on_threads(play, 3)
    assert caught.value.blamed == (1,)


@pytest.mark.parametrize(
    ("waiting", "afterwards"),
    [
        ("comm.barrier()", "AbortedError"),
        ("comm.receive_bytes()", "AbortedError"),
        ("comm.receive_bytes_async().wait()", "fine"),
        ("asyncio.run(asyncio.wait_for(comm.probe_async(), None))", "fine"),
        ("heap.wait_until(heap.allocate(1, 'uint64'), '!=', 0)", "fine"),
        ("comm.duplicate().symmetric_heap(64)", "fine"),
        ("comm.duplicate().shrink()", "fine"),
        ("allfold.init(newcomer=True, store=sys.argv[2])", "fine"),
        ("allfold.init(rank=1, size=2, store=sys.argv[2])", "fine"),
    ],
)
def test_ctrl_c_ends_a_wait(waiting, afterwards, tmp_path):
    script = """
        import asyncio, sys, allfold
        comm = allfold.init()
        heap = comm.symmetric_heap(64)
        if comm.rank == 0:
            try:
                # This prints only if the wait has released the GIL.
                when_waiting(print, "waiting")
                exec(sys.argv[1])
            except KeyboardInterrupt:
                print("interrupted")
        else:
            input()
        try:
            comm.barrier()  # Rank 1 may pass the one that rank 0 entered before its abort.
            comm.barrier()
            print("fine")
        except allfold.Error as error:
            print(type(error).__name__)
    """
    with harness.started(WHEN_WAITING + dedent(script), 2, waiting, tmp_path) as job:
        assert job[0].stdout.readline() == "waiting\n"
        job[0].send_signal(signal.SIGINT)
        assert job[0].stdout.readline() == "interrupted\n"
        print(file=job[1].stdin, flush=True)
        assert [process.stdout.readline() for process in job] == [f"{afterwards}\n"] * 2


def test_a_signal_whose_handler_returns_changes_nothing():
    script = """
        import signal, allfold, numpy
        comm, total = allfold.init(), numpy.ones(1)
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: comm.send(b"now", 1))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            comm.receive_bytes()
        comm.all_reduce(total)
        print(total[0])
    """
    with harness.started(script, 2) as job:
        assert harness.outputs(job) == [(0, "2.0\n", "")] * 2


def test_what_was_started_is_finished_at_exit():
    script = """
        import time, allfold, numpy
        comm = allfold.init(backend="tcp")
        if comm.rank == 0:
            comm.send_async(numpy.arange(1 << 21), 1)
            kept, never = comm.send_async(numpy.arange(1 << 21), 1), comm.receive_bytes_async()
        else:
            time.sleep(0.3)
            for out in numpy.zeros((2, 1 << 21), int):
                comm.receive(out)
                print(out[-1])
    """
    with harness.started(script, 2) as job:
        assert harness.outputs(job) == [(0, "", ""), (0, "2097151\n" * 2, "")]


def test_a_forked_child_is_refused_and_harms_nothing():
    script = """
        import os, sys, warnings, allfold
        warnings.simplefilter("ignore")
        comm = allfold.init()
        receiving = comm.receive_bytes_async()
        if os.fork() == 0:
            try:
                comm.barrier()
            except allfold.InvalidArgumentError as error:
                print("fork" in str(error))
            sys.exit()
        os.wait()
        comm.send(b"hello", 1 - comm.rank)
        print(receiving.wait()[0])
    """
    with harness.started(script, 2) as job:
        assert harness.outputs(job) == [(0, "True\nb'hello'\n", "")] * 2


def test_a_rank_answers_while_another_of_its_threads_holds_the_gil():
    script = """
        import ctypes, time, allfold, numpy
        comm = allfold.init()
        values = numpy.ones(1 << 22)
        if comm.rank == 0:
            # This keeps the GIL until the pipe has a byte.
            hold = ctypes.PyDLL(None).read
            when_waiting(hold, 0, ctypes.create_string_buffer(1), 1)
        else:
            time.sleep(1)
        comm.all_reduce(values)
        print(values[-1])
    """
    with harness.started(WHEN_WAITING + dedent(script), 2, ALLFOLD_TIMEOUT="20") as job:
        assert job[1].stdout.readline() == "2.0\n"
        print(file=job[0].stdin, flush=True)
        assert job[0].stdout.readline() == "2.0\n"


def test_a_child_of_multiprocessing_finishes_its_calls(tmp_path):
    script = """
        import multiprocessing, sys, time, allfold, numpy
        def play(rank):
            comm = allfold.init(rank=rank, size=2, store=sys.argv[1], interface="lo")
            values = numpy.full(1 << 20, 1 - rank)
            if rank == 0:
                comm.send_async(values, 1)
            else:
                time.sleep(0.3)
                comm.receive(values)
                print(values[-1])
        context = multiprocessing.get_context("fork")
        for rank in range(2):
            context.Process(target=play, args=[rank]).start()
    """
    with harness.started(script, 1, tmp_path) as job:
        assert harness.outputs(job) == [(0, "1\n", "")]
