#!/usr/bin/env python3
"""Times a <bits/stdc++.h> program in nscell and with plain g++, and 50 cases against one.

Run it as root on an idle machine. Every compile gets a source of its own, so the cache never helps. Contenders take
turns within each round, and the figures are medians.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from subject import Subject, frame

# Those of the built-in runtime.
FLAGS = ["-std=c++17", "-O2", "-pipe", "-pthread"]
PROGRAM = """\
#include <bits/stdc++.h>
using namespace std;
int main() {
    int n;
    cin >> n;
    vector<long long> values(n);
    for (auto &value : values) cin >> value;
    sort(values.begin(), values.end());
    cout << values[n / 2] << "\\n";
    return n == -SERIAL;
}
"""
INPUT, ANSWER = "5\n9 1 7 3 5\n", "5\n"
serials = itertools.count(1)


def fresh_source() -> str:
    return PROGRAM.replace("SERIAL", str(next(serials)))


def time_plain(folder: Path) -> float:
    (folder / "main.cpp").write_text(fresh_source())
    start = time.perf_counter()
    subprocess.run(["g++", *FLAGS, "-o", "main", "main.cpp"], cwd=folder, check=True)
    if subprocess.check_output([folder / "main"], input=INPUT, text=True) != ANSWER:
        raise RuntimeError("the program gave a wrong answer")
    return time.perf_counter() - start


def time_cases(daemon: Subject, count: int) -> float:
    request = frame(language="cpp", code=fresh_source(), cases=[{"stdin": INPUT, "expected": ANSWER}] * count)
    start = time.perf_counter()
    result = daemon.call(request)
    took = time.perf_counter() - start
    if result["compile_cached"] or len(result["cases"]) != count:
        raise RuntimeError(f"not the work that was meant: {result}")
    # The next contender should not pay for tearing these jails down.
    while daemon.info()["load"]["memory_reserved_mb"]:
        time.sleep(0.001)
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of nscell")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true", help="print every sample, in seconds")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Subject(options.binary.resolve(), Path(folder, "daemon")) as daemon:
        first = time_cases(daemon, 1)
        rounds = [
            (time_plain(Path(folder)), time_cases(daemon, 1), time_cases(daemon, 50)) for _ in range(options.rounds)
        ]
    samples = dict(zip(["plain g++", "nscell, 1 case", "nscell, 50 cases"], zip(*rounds, strict=True), strict=True))
    if options.json:
        print(json.dumps({"first request": first, **samples}))
        return
    for name, times in samples.items():
        print(
            f"{name:18}{statistics.median(times) * 1000:6.0f} ms  ({min(times) * 1000:.0f} to {max(times) * 1000:.0f})"
        )
    plain, one, fifty = map(statistics.median, samples.values())
    print(f"nscell is {plain / one:.1f} times as fast as plain g++; 50 cases cost {fifty / one:.2f} times one.")
    print(f"The daemon's first request, which precompiles the header, took {first * 1000:.0f} ms.")


if __name__ == "__main__":
    main()
