#!/usr/bin/env python3
"""Finds the number of clients at which a host's throughput stops growing, and says which part is the limit.

    sudo benches/scaling.py "$(command -v nscell)"

It starts a daemon of its own, and needs a quiet machine and nothing but Python.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from subject import Subject, connect, frame, run_all

WORK = {"true": frame(argv=["true"]), "python": frame(language="python", code="print(sum(range(1000)))")}
# A part that computes for this share of the time is saturated.
BUSY = 0.85
# Twice the clients must bring this much more, or throughput has stopped growing.
GROWTH = 1.1
CLIENTS_IN_A_PROCESS = 8
ADVICE = {
    "cores": "All cores are busy, so only more of them would help.",
    "spawner": "A spawner is saturated. Raise pool.spawners.",
    "zygote": "A zygote is saturated. Raise pool.spawners, since each has zygotes of its own.",
    "server": "A thread of the server is saturated. Run a second daemon.",
    "client": "This benchmark's own client is saturated, so the host can do more.",
    "kernel": "Cores are idle and no part of nscell is saturated, so runs wait for the kernel's locks on cgroups, "
    "mounts and network namespaces. Cases that share a jail, and sessions, take those only once.",
}


@dataclass
class Step:
    clients: int
    rate: float
    shares: dict[str, float]
    """For each part, the share of the time that its busiest thread computed."""

    def limit(self) -> str:
        return next((part for part, share in self.shares.items() if share >= BUSY), "kernel")


def load(socket: Path, request: bytes, clients: int, seconds: float) -> tuple[float, float]:
    """Runs a second, and the share of the time that this process computed."""
    count, deadline, before = 0, time.monotonic() + seconds, time.process_time()

    def requests() -> Iterator[bytes]:
        nonlocal count
        while time.monotonic() < deadline:
            count += 1
            yield request

    took = run_all(requests(), [connect(socket) for _ in range(clients)])
    return count / took, (time.process_time() - before) / took


def thread_seconds(pids: list[int]) -> dict[Path, float]:
    files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return {file: int(file.read_text().split()[0]) / 1e9 for file in files}


def idle_seconds(cores: set[int]) -> float:
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    names = {f"cpu{core}" for core in cores}
    return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in names) / os.sysconf("SC_CLK_TCK")


def measure(subject: Subject, request: bytes, clients: int, seconds: float) -> Step:
    cores, roles = os.sched_getaffinity(0), subject.processes()
    parts = {part: roles[part] for part in ("spawner", "zygote", "server")}
    groups = [min(CLIENTS_IN_A_PROCESS, left) for left in range(clients, 0, -CLIENTS_IN_A_PROCESS)]
    with ProcessPoolExecutor(len(groups)) as pool:
        before = {part: thread_seconds(pids) for part, pids in parts.items()}
        start, idle = time.monotonic(), idle_seconds(cores)
        loads = [each.result() for each in [pool.submit(load, subject.socket, request, n, seconds) for n in groups]]
        took = time.monotonic() - start
    shares = {"cores": 1 - (idle_seconds(cores) - idle) / took / len(cores)}
    for part, pids in parts.items():
        spent = (now - before[part].get(thread, 0) for thread, now in thread_seconds(pids).items())
        shares[part] = max(spent, default=0) / took
    shares["client"] = max(share for _, share in loads)
    return Step(clients, sum(rate for rate, _ in loads), shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--work", choices=WORK, default="python")
    parser.add_argument("--seconds", type=float, default=4, help="for each number of clients")
    parser.add_argument("--config", type=Path, help="the daemon's configuration")
    args = parser.parse_args()
    config, request = args.config.read_text() if args.config else "", WORK[args.work]
    with tempfile.TemporaryDirectory() as folder, Subject(args.binary.resolve(), Path(folder, "d"), config) as subject:
        cores = len(os.sched_getaffinity(0))
        # Starts every spawner's zygote.
        subject.run_all([request] * 8 * cores, 2 * cores)
        time.sleep(1)
        idle = idle_seconds(os.sched_getaffinity(0))
        time.sleep(1)
        if (others := 1 - (idle_seconds(os.sched_getaffinity(0)) - idle) / cores) > 0.1:
            print(f"Other work takes {others:.0%} of the cores, so these figures will be too low.")
        steps: list[Step] = []
        for clients in (1 << power for power in range((4 * cores).bit_length())):
            time.sleep(0.5)
            steps.append(step := measure(subject, request, clients, args.seconds))
            shares = ", ".join(f"{part} {share:.0%}" for part, share in step.shares.items())
            print(f"{clients:4} clients: {step.rate:6.0f} runs a second; busy: {shares}", flush=True)
    best = max(steps, key=lambda step: step.rate)
    enough = next(step for step in steps if step.rate * GROWTH > best.rate)
    print(f"On {cores} cores, throughput stops growing at {enough.clients} clients.")
    print(f"The most was {best.rate:.0f} runs a second, with {best.clients}.")
    print(ADVICE[best.limit()])


if __name__ == "__main__":
    main()
