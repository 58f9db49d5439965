"""Compares the math reward with OpenAI's marks for model solutions to GSM8K's test problems.

Usage: python benchmarks/math_reward.py example_model_solutions.jsonl
"""

import json
import sys
from pathlib import Path

from ftcli.rewards.functions import RewardSample, math

if __name__ == "__main__":
    agreed = []
    for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines()):
        gold = "\n#### ".join(row["ground_truth"].rsplit("\nA: ", 1))  # as GSM8K itself ends an answer
        for marked in (value for value in row.values() if isinstance(value, dict)):
            agreed.append(math({}, RewardSample(marked["solution"], 0, gold)) == marked["is_correct"])
    print(f"{sum(agreed):,} of {len(agreed):,} marks agree")
