"""Builds and prints the summary that `ftcli train` ends with."""

import math
import shlex

from rich.table import Table

from ftcli.cli.common import out
from ftcli.cli.progress import duration
from ftcli.commands.train import Outcome
from ftcli.results import Trained
from ftcli.runs.advice import advice_on


def summary(outcome: Outcome) -> Trained:
    """Returns the result of a run, as `--json` prints it."""
    state = outcome.state
    steps = outcome.history.steps
    evaluations = outcome.history.evaluations
    facts: Trained = {
        "status": state.status,
        "output_dir": str(outcome.folder.path),
        "steps": len(steps),
        "planned_steps": state.steps,
        "learning_rate": state.peak_rate,
    }
    if state.status == "stopped" or state.model_step is None:
        return facts
    return {
        **facts,
        "already_finished": outcome.already_finished,
        "model": str(outcome.folder.model),
        "model_step": state.model_step,
        "seconds": sum(line["seconds"] for line in steps),
        "computed_tokens": sum(line["computed_tokens"] for line in steps),
        "loss": steps[-1]["loss"],
        "eval": {"before": evaluations[0], "after": evaluations[state.model_step]} if evaluations else None,
        "streamed": state.streamed,
        "failing_tools": state.failing_tools,
        "drift": state.drift,
        "suspect_rows": [{"source": row["source"], "loss": row["loss"]} for row in state.suspect_rows],
        "advice": advice_on(state, outcome.history),
        "next": _next_command(outcome),
    }


def _next_command(outcome: Outcome) -> str:
    run = str(outcome.folder.path)
    if outcome.data.eval:
        return shlex.join(["ftcli", "evaluate", run])
    if outcome.history.options.trains_head:
        return shlex.join(["ftcli", "generate", run, "--data", "FILE"])
    return shlex.join(["ftcli", "chat", run])


def print_summary(facts: Trained) -> None:
    """Prints how a run ended, and its evaluation before and after."""
    if facts["status"] == "stopped":
        if facts["learning_rate"] is None:
            out.print("Stopped during the race of learning rates, which is saved.")
        else:
            saved = "a checkpoint is saved" if facts["steps"] else "there was nothing to save"
            out.print(f"Stopped after step {facts['steps']:,} of {facts['planned_steps']:,}; {saved}.")
        out.print("Run the same command, without --overwrite or --resume-from, to resume.")
        return
    if facts["already_finished"]:
        out.print("This run has already finished. Pass --overwrite to train it again.")
    speed = facts["computed_tokens"] / facts["seconds"]
    out.print(f"\nTrained to step {facts['steps']:,} in {duration(facts['seconds'])}, at {speed:,.0f} tokens/s.")
    for key, counts in facts["streamed"].items():
        lost = {"truncated": counts["truncated"]}
        lost |= {f"dropped ({reason})": count for reason, count in counts["dropped"].items()}
        fates = "".join(f", {count:,} {what}" for what, count in lost.items() if count)
        out.print(f"{key}: {counts['read']:,} rows read{fates}.")
    if facts["steps"] < facts["planned_steps"]:
        out.print(f"It stopped early, short of {facts['planned_steps']:,}, because evaluation was no longer improving.")
    if facts["model_step"] != facts["steps"]:
        out.print(f"The model is that of step {facts['model_step']:,}, which evaluated best.")
    if facts["eval"]:
        table = Table("evaluation", box=None, pad_edge=False)
        for name in facts["eval"]:
            table.add_column(name, justify="right")
        for name, before in facts["eval"]["before"].items():
            table.add_row(name, f"{before:.4f}", f"{facts['eval']['after'].get(name, math.nan):.4f}")
        out.print(table)
    else:
        out.print(f"The last step's loss was {facts['loss']:.4f}. Set data.eval to compare before and after.")
    for finding in (*facts["failing_tools"], *facts["advice"]):
        out.print(finding)
    out.print(f"The model is in {facts['model']}. Try it:\n  {facts['next']}")
