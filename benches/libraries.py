#!/usr/bin/env python3
"""Times real programs in nscell and with the plain toolchain under bubblewrap, and 100 cases with and without
`case_isolation`.

Run it as root on an idle machine that has bubblewrap, sympy, scikit-learn, pytest, g++, a JDK, Node and Ruby.
Contenders take turns within each round. Every compile gets a source of its own, so the cache never helps.
sandlock takes part if this Python can import it.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rivals import HAS_SANDLOCK, PYTHON, bubblewrap, run_in_sandlock, run_processes
from speed import report, take_turns
from subject import Subject, frame

SYMPY = "from sympy import symbols, solve\nx = symbols('x')\nprint(solve(x**2 - 3))"
SKLEARN = """\
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
data = make_classification(random_state=0)
print(LogisticRegression().fit(*data).score(*data))
"""
JAVA = "public class Main { public static void main(String[] a) { System.out.println(SERIAL); } }"
CPP = "#include <assert.h>\n#include <bits/stdc++.h>\nint main() { std::cout << std::vector<int>{SERIAL}[0]; }"
# The language, the source file, the code, and the plain toolchain's command.
PROGRAMS = {
    "Solve an equation with sympy": ("python", "main.py", SYMPY, f"{PYTHON} main.py"),
    "Fit a small scikit-learn model": ("python", "main.py", SKLEARN, f"{PYTHON} main.py"),
    "A one-test pytest file": ("pytest", "main.py", "def test(): pass", "pytest-3 -p no:cacheprovider main.py"),
    "A new Java program": ("java", "Main.java", JAVA, "javac Main.java && java Main"),
    "C++ with another header first": ("cpp", "main.cpp", CPP, "g++ -std=c++17 -O2 -pipe -pthread main.cpp && ./a.out"),
}
ECHOES = {
    "cpp": "#include <iostream>\nint main() { int n; std::cin >> n; std::cout << n; }",
    "java": """class Main {
        public static void main(String[] a) { System.out.println(new java.util.Scanner(System.in).nextInt()); }
    }""",
    "javascript": "console.log(require('fs').readFileSync(0, 'utf8'))",
    "ruby": "puts gets",
}
CASES = [{"stdin": str(number), "expected": str(number)} for number in range(100)]
serials = map(str, itertools.count())


def contenders(daemon: Subject, folder: Path, program: tuple[str, str, str, str]) -> dict[str, Callable[[], float]]:
    language, name, code, command = program
    readable = [Path("/etc/alternatives"), *Path("/etc").glob("java*")]

    def plain() -> float:
        (folder / name).write_text(code.replace("SERIAL", next(serials)))
        words = bubblewrap(["--chdir", str(folder), "sh", "-c", command], readable, [folder])
        return run_processes([words], 1) * 1000

    def landlocked() -> float:
        (folder / name).write_text(code.replace("SERIAL", next(serials)))
        return run_in_sandlock([["sh", "-c", command]], 1, folder) * 1000

    def ours() -> float:
        return daemon.time_call(frame(language=language, code=code.replace("SERIAL", next(serials)))) * 1000

    return {"nscell": ours, "bubblewrap": plain} | ({"sandlock": landlocked} if HAS_SANDLOCK else {})


def time_cases(daemon: Subject, language: str, isolation: str) -> float:
    return (
        daemon.time_call(frame(language=language, code=ECHOES[language], cases=CASES, case_isolation=isolation)) * 1000
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of nscell")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Subject(options.binary.resolve(), Path(name, "daemon")) as daemon:
        for title, program in PROGRAMS.items():
            both = contenders(daemon, Path(tempfile.mkdtemp(dir=name)), program)
            first = both["nscell"]()
            report(title, "ms", take_turns(options.rounds, both, 0.1), "bubblewrap")
            print(f"  The daemon's first took {first:.0f} ms.")
        for language in ECHOES:
            kinds = ["interpreter"] * (language in ("java", "javascript")) + ["process", "jail"]
            both = {isolation: partial(time_cases, daemon, language, isolation) for isolation in kinds}
            # Compiles it.
            take_turns(1, {isolation: both[isolation] for isolation in kinds[:-1]}, 0)
            report(f"100 cases of {language}", "ms", take_turns(3, both, 0.1), "jail")


if __name__ == "__main__":
    main()
