"""A reward for GRPO: scores a group of replies to one problem, and gives each its advantage.

The row has the layout of APPS and TACO, and `reward` has the form that TRL's GRPOTrainer takes in `reward_funcs`.
"""

import json
import statistics

from nscell.rewards import compute_scores

ROW = {
    "question": "Read n, and then n integers on one line. Print the sum of the even ones.",
    "input_output": json.dumps({"inputs": ["3\n1 2 4\n", "2\n-2 7\n", "1\n5\n"], "outputs": ["6\n", "-2\n", "0\n"]}),
}
REPLIES = [
    "```python\ninput()\nprint(sum(n for n in map(int, input().split()) if n % 2 == 0))\n```",
    "```python\ninput()\nprint(sum(map(int, input().split())))\n```",
    "```python\nwhile True: pass\n```",
    "I do not know.",
]


def reward(completions: list[str], input_output: list[str], **other_columns: object) -> list[float]:
    return compute_scores("taco", completions, input_output, timeout=2)


def main() -> None:
    rewards = reward(REPLIES, input_output=[ROW["input_output"]] * len(REPLIES))
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards) + 1e-4
    for score in rewards:
        print(f"reward {score:.0f}, advantage {(score - mean) / spread:+.2f}")


if __name__ == "__main__":
    main()
