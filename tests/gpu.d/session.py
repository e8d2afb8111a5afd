"""Runs programs under a time limit, and keeps the table of outcomes."""

import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

COMPANIONS = Path(__file__).parent
PACKAGE = COMPANIONS.resolve().parents[1] / "crates/python"
Word = str | Path


class Failed(Exception):
    """A test failed, a result was wrong, or a program did not end well."""


class Skipped(Exception):
    """This machine lacks a tool."""


class Session:
    def __init__(self, programs: Path, scratch: Path, log: Path | None, nccl: Path | None) -> None:
        self.nccl = nccl
        self.programs = programs
        self.allfold = programs / "allfold"
        self.scratch = scratch
        self.log = log or Path(os.devnull)
        self.log.write_text("")
        self.rows: list[tuple[str, str, str]] = []
        self.current = ""
        self.start = time.monotonic()

    def run(self, seconds: int, *command: Word, **variables: str) -> str:
        """Gives the command's standard output, if it succeeds in time."""
        words = ["timeout", "--kill-after=3", str(seconds), *map(str, command)]
        # A stalled call then names its cause before the program is ended.
        settings = {"ALLFOLD_TIMEOUT": str(seconds // 2), "ALLFOLD_INTERFACE": "lo"}
        ended = subprocess.run(
            words,
            env=os.environ | settings | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        record = f"$ {shlex.join(words)}\n{ended.stdout}{ended.stderr}"
        with self.log.open("a") as log:
            log.write(record)
        if ended.returncode == 0:
            return ended.stdout
        print(*record.splitlines()[-40:], sep="\n", flush=True)
        if ended.returncode == 124:
            raise Failed(f"still running after {seconds} s")
        raise Failed(f"exit status {ended.returncode}")

    def two_hosts(self, each: int) -> list[Word]:
        """The words that run the next program as a job of two hosts, with `each` ranks on both."""
        if not shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin"):
            raise Skipped("hosts made of namespaces need iproute2")
        return [COMPANIONS / "two-hosts", str(each)]

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """A failure ends the step, and the others go on."""
        print(f"[{time.monotonic() - self.start:5.1f} s] {name}", flush=True)
        self.current = name
        try:
            yield
        except Failed as cause:
            self.rows.append((name, "FAILED", str(cause)))
        except Skipped as cause:
            self.rows.append((name, "skipped", str(cause)))

    def passed(self, note: str) -> None:
        self.rows.append((self.current, "passed", note))

    def measured(self, figures: str, is_met: bool | None = None, name: str = "") -> None:
        outcome = {None: "", True: "met", False: "missed"}[is_met]
        self.rows.append((name or self.current, outcome, figures))

    def has_failed(self) -> bool:
        return any(outcome == "FAILED" for _, outcome, _ in self.rows)

    def print_table(self) -> None:
        width = max(len(name) for name, _, _ in self.rows)
        print()
        for name, outcome, note in self.rows:
            print(f"{name:{width}}  {outcome:7}  {note}")
        verdict = "FAILED" if self.has_failed() else "passed"
        print(f"\nVerdict: {verdict} in {time.monotonic() - self.start:.0f} s")
