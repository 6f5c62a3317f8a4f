#!/usr/bin/env python3
"""Times the rewards beside the graders that trainers use, which run under bubblewrap with a worker for each core.

PROBLEMS is as for cases.py. It needs a daemon, the Python package on the path, and numpy and pytest in this Python.
"""

import argparse
import gzip
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from cases import SOLUTIONS
from nscell.rewards import compute_scores
from rivals import ENV, bubblewrap
from speed import report, take_turns
from training_sets import kodcode

# Each reads its samples, and prints its scores with the seconds that they took, without its own start.
DRIVER = """
import json, os, sys, time
from concurrent.futures import ProcessPoolExecutor
samples = json.load(sys.stdin)
start = time.perf_counter()
with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    scores = list(pool.map(grade, *zip(*samples)))
print(json.dumps([scores, time.perf_counter() - start]))
"""
# As verl's default reward calls it.
PRIME_CODE = """
from prime_code import compute_score
def grade(code, tests):
    return compute_score(code, tests, continuous=True)[0] == 1
"""
PYTEST = """
import json, pathlib, subprocess, sys, tempfile
def grade(code, tests):
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "solution.py").write_text(code)
        pathlib.Path(folder, "test_it.py").write_text("from solution import *\\n" + json.loads(tests))
        command = ["timeout", "10", sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider"]
        return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0
"""


def compare(title: str, samples: Sequence[tuple[str, object]], grader: str, path: list[Path], rounds: int) -> None:
    passes: dict[str, list[bool]] = {}

    def ours() -> float:
        codes, truths = zip(*samples, strict=True)
        start = time.perf_counter()
        passes["nscell"] = [score == 1 for score in compute_scores(None, codes, truths, on_error="skip")]
        return time.perf_counter() - start

    def theirs() -> float:
        command = bubblewrap([sys.executable, "-c", grader + DRIVER], [Path("/etc/alternatives"), *path])
        env = ENV | {"PYTHONPATH": ":".join(map(str, path))}
        printed = subprocess.check_output(command, input=json.dumps(samples), text=True, env=env)
        passes["theirs"], seconds = json.loads(printed.splitlines()[-1])
        return float(seconds)

    contenders: dict[str, Callable[[], float]] = {"nscell": ours, "theirs": theirs}
    print(f"\nnscell's first batch, which also checks each row, took {ours():.2f} s.", end="")
    report(f"{len(samples)} samples of {title}", "seconds", take_turns(rounds, contenders, 0.5), "theirs")
    agreed = sum(a == b for a, b in zip(*passes.values(), strict=True))
    print(f"  {sum(passes['nscell'])} pass here, and {agreed} verdicts agree.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", metavar="PROBLEMS", type=Path)
    parser.add_argument("--prime-code", type=Path, metavar="FOLDER", help="verl's utils/reward_score")
    parser.add_argument("--kodcode", type=Path, help="a checkout of KodCode-AI/kodcode")
    parser.add_argument("--rows", type=int, default=24, help="how many of KodCode's")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.problems and args.prime_code:
        tests = {row["problem_id"]: row["input_output"] for row in map(json.loads, gzip.open(args.problems))}
        # Right, wrong, and one that crashes.
        kinds = ["{}", "{}", "{}\nprint(1)", "input = None\n{}"]
        programs = [(kind.format(code), tests[name]) for name, code in SOLUTIONS.items() for kind in kinds * 4]
        compare("CodeContests, beside prime_code", programs, PRIME_CODE, [args.prime_code], args.rounds)
    if args.kodcode:
        rows = list(kodcode(args.kodcode))[: args.rows]
        samples = [(code, row.ground_truth) for row in rows for code in [row.own, *row.samples]]
        compare("KodCode, beside pytest in a subprocess", samples, PYTEST, [], args.rounds)


if __name__ == "__main__":
    main()
