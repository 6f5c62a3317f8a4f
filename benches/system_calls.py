#!/usr/bin/env python3
"""Counts the system calls of one run in all of the daemon's processes, and those that take a lock of the whole host.

It needs root and strace. Each count is the difference between two batches, so start-up is left out.
"""

import argparse
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from scaling import WORK
from subject import Subject

# Each kernel lock, with the calls that take it as strace shows them.
LOCKS = {
    "cgroup_mutex": r'^(mkdirat|unlinkat)\(.*"jails/|CLONE_INTO_CGROUP|^write\(\d+<[^>]*/(cgroup.procs|tasks)>',
    "cgroup_threadgroup_rwsem": r"^write\(\d+<[^>]*/cgroup.procs>",
    "rtnl_mutex": r"^unshare.*CLONE_NEWNET|SIOCSIFFLAGS",
    "namespace_sem": r"^(mount|mount_setattr)\(|^clone.*CLONE_NEWNS",
}


def trace(subject: Subject, request: bytes, runs: int, log: Path) -> list[str]:
    pids = [f"--attach={pid}" for pids in subject.processes().values() for pid in pids]
    with subprocess.Popen(["strace", "-qq", "-f", "-y", "-o", str(log), *pids]) as strace:
        time.sleep(2)
        subject.run_all([request] * runs, 1)
        time.sleep(2)
        strace.send_signal(signal.SIGINT)
    return re.findall(r"(?m)^\d+ +(\w+\(.*)", log.read_text(errors="replace"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Subject(args.binary.resolve(), Path(folder, "daemon")) as subject:
        for name, request in WORK.items():
            subject.run_all([request] * 8, 1)
            time.sleep(2)
            counts = Counter[str]()
            for sign, runs in (-1, 8), (1, 8 + args.runs):
                for call in trace(subject, request, runs, Path(folder, "log")):
                    locks = [lock for lock, pattern in LOCKS.items() if re.search(pattern, call)]
                    counts.update(dict.fromkeys(["all", call.partition("(")[0], *locks], sign))
            each = {what: f"{what} {count / args.runs:.0f}" for what, count in counts.most_common()}
            print(f"{name}, on cgroup v{subject.info()['isolation']['cgroup']}")
            print("  Calls:", ", ".join([text for what, text in each.items() if what not in LOCKS][:12]))
            print("  Locks:", ", ".join(each.get(lock, f"{lock} 0") for lock in LOCKS))


if __name__ == "__main__":
    main()
