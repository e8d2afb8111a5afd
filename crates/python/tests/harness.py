"""Runs a test's function on several ranks: as threads, or as processes."""

import inspect
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import allfold
import pytest

# Only a hang takes this long.
HANG_SECONDS = 120

# A shell's background job ignores Ctrl-C, and the processes that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

full = pytest.mark.skipif(not os.environ.get("FULL_TESTS"), reason="runs with FULL_TESTS=1")


def on_threads(function, ranks, **options):
    """What `function(comm)` returns on each rank of a job within this process."""

    def play(comm):
        with comm:
            return function(comm)

    with ThreadPoolExecutor(ranks) as pool:
        plays = [
            pool.submit(play, it) for it in allfold.threads(ranks, timeout=HANG_SECONDS, **options)
        ]
    errors = [play.exception() for play in plays if play.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, allfold.AbortedError))
    return [play.result() for play in plays]


def free_port():
    """A port in TIME_WAIT: the kernel gives it to nobody else, but a listener may ask for it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()),
    ):
        server.accept()[0].close()
        return server.getsockname()[1]


@contextmanager
def started(script, ranks, *arguments, **variables):
    """The processes of a job that runs the text `script`. Those that are left get killed."""
    environment = {
        **{key: value for key, value in os.environ.items() if not key.startswith("ALLFOLD_")},
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "ALLFOLD_TOKEN": secrets.token_hex(),
        "ALLFOLD_TIMEOUT": str(HANG_SECONDS),
        **variables,
    }
    command = [sys.executable, "-u", "-c", textwrap.dedent(script), *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    job = []
    try:
        for rank in range(ranks):
            variables = {**environment, "RANK": str(rank)}
            job.append(subprocess.Popen(command, env=variables, text=True, **pipes))
        yield job
    finally:
        for process in job:
            with process:
                process.kill()


def outputs(job):
    """Waits for each process, and gives its exit status, standard output and standard error."""
    with ThreadPoolExecutor(len(job)) as pool:
        texts = list(pool.map(lambda process: process.communicate(timeout=HANG_SECONDS), job))
    return [(process.returncode, *text) for process, text in zip(job, texts, strict=True)]


_CALL = """
import pickle, runpy, sys
import allfold
path, name, arguments, sys.path[:] = pickle.loads(bytes.fromhex(sys.argv[1]))
result = runpy.run_path(path)[name](allfold.init(), *arguments)
print(pickle.dumps(result).hex())
"""


def _order(function, arguments):
    return pickle.dumps((inspect.getfile(function), function.__name__, arguments, sys.path)).hex()


def _result(output):
    return pickle.loads(bytes.fromhex(output.split()[-1]))


def on_processes(function, ranks, *arguments, **variables):
    """What a test module's `function(comm, *arguments)` returns on each of several processes."""
    with started(_CALL, ranks, _order(function, arguments), **variables) as job:
        ends = outputs(job)
    assert not any(status for status, _, _ in ends), "\n".join(error for _, _, error in ends)
    return [_result(output) for _, output, _ in ends]


def with_respawn(function, ranks, *arguments):
    """The same under `allfold run --respawn 1`, for the ranks that finish."""
    launcher = [sys.executable, "-m", "allfold", "run", "--ranks", str(ranks), "--respawn", "1"]
    ended = subprocess.run(
        [*launcher, "--", sys.executable, "-c", _CALL, _order(function, arguments)],
        env=os.environ | {"ALLFOLD_TIMEOUT": str(HANG_SECONDS)},
        capture_output=True,
        text=True,
        timeout=2 * HANG_SECONDS,
        check=False,
    )
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    return [_result(line) for line in sorted(ended.stdout.splitlines())]
