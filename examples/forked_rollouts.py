"""Prepares a repository task once, forks it into rollouts, and scores each by the repository's tests.

It needs root, git and pytest. For a real task, give the session `environment=IMAGE`, and put an agent in each fork.
"""

from concurrent.futures import ThreadPoolExecutor

import nscell

PREPARE = """
git init -q .
echo 'def mean(numbers): return sum(numbers) // len(numbers)' >stats.py
printf 'from stats import mean\\ndef test_mean(): assert mean([1, 2]) == 1.5\\n' >test_stats.py
git add . && git -c user.name=example -c user.email=example@localhost commit -qm 'Add the mean'
"""
ATTEMPTS = {
    "mends the bug": "sed -i 's|//|/|' stats.py",
    "does nothing": "true",
    "empties the test": "echo 'def test_mean(): pass' >test_stats.py",
}


def score(fork: nscell.Session, attempt: str) -> int:
    with fork:
        fork.run(attempt, "sh")
        return int(fork.run("git checkout -q HEAD test_stats.py && python3 -m pytest -q", "sh").ok)


def main() -> None:
    with nscell.Client().session(system=True, cwd="/repository", timeout=120) as prepared:
        if not (result := prepared.run(PREPARE, "sh")).ok:
            raise SystemExit(result.summary())
        forks = prepared.fork(len(ATTEMPTS))
    with ThreadPoolExecutor() as pool:
        for name, points in zip(ATTEMPTS, pool.map(score, forks, ATTEMPTS.values()), strict=True):
            print(f"{name}: {points}")


if __name__ == "__main__":
    main()
