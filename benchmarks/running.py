"""Builds and runs `allfold bench`, away from the machine's network."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Microseconds for each size in bytes.
Times = dict[int, float]


def built_command() -> str:
    subprocess.run(["cargo", "build", "-q", "--release", "-p", "allfold-cli"], cwd=ROOT, check=True)
    return str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/allfold")


def on_loopback(command: list[str]) -> list[str]:
    """Runs a command and returns its lines. Reno is faster than BBR on loopback."""
    setup = 'ip link set lo up; echo reno >/proc/sys/net/ipv4/tcp_congestion_control; exec "$@"'
    done = subprocess.run(
        ["unshare", "-n", "sh", "-c", setup, "sh", "timeout", "-k", "2", "180", *command],
        env=os.environ | {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\nexit {done.returncode}: {' '.join(command)}")
    return done.stdout.splitlines()


def bench(
    program: str, flags: list[str], launcher: Sequence[str] = ()
) -> tuple[Times, dict[int, str]]:
    """Gives the times, and the algorithm at each size."""
    lines = on_loopback([*launcher, program, "bench", *flags, "--json"])
    rows = [json.loads(line) for line in lines]
    if any(row["wrong"] for row in rows):
        sys.exit("allfold reported wrong elements")
    times = {row["bytes"]: row["time_us"] for row in rows}
    return times, {row["bytes"]: row["algorithm"] for row in rows}


def readable(size: float) -> str:
    power = sum(size >= 1024**step for step in (1, 2, 3))
    return f"{size / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB'][power]}"
