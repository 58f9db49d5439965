"""What `train` says when it is done."""

import json
import shlex
from typing import Any

from rich.table import Table

from ftcli.builder import Prepared
from ftcli.cli.common import out, printable
from ftcli.cli.progress import duration
from ftcli.run.loop import Run


def summary(run: Run, prepared: Prepared) -> dict[str, Any]:
    steps = [line for line in run.history if line["split"] == "train"]
    evaluations = [
        {name: value for name, value in line.items() if name not in ("split", "step")}
        for line in run.history
        if line["split"] == "eval"
    ]
    return {
        "status": "finished",
        "output_dir": str(run.folder.path),
        "model": str(run.folder.model),
        "steps": len(steps),
        "seconds": sum(line["seconds"] for line in steps),
        "computed_tokens": sum(line["computed_tokens"] for line in steps),
        "loss": steps[-1]["loss"],
        "eval": {"before": evaluations[0], "after": evaluations[-1]} if evaluations else None,
        "next": _next_command(run, prepared),
    }


def _next_command(run: Run, prepared: Prepared) -> str:
    """A command that asks the saved model one of the data's own prompts, through stock transformers."""
    row = (prepared.eval or prepared.train).first
    chat = [{"role": message.role, "content": message.content} for message in row.prompt] if row else []
    if not chat or len(str(chat)) > 500:
        chat = [{"role": "user", "content": "Hello"}]
    prompt = chat if prepared.merger.renderer.template else chat[-1]["content"]
    trust = ", trust_remote_code=True" if run.recipe.base_model.trust_remote_code else ""
    folder, stop = _quoted(str(run.folder.model)), prepared.merger.renderer.stop_id
    code = (
        f'from transformers import pipeline; ask = pipeline("text-generation", {folder}{trust}); '
        f"print(ask({_quoted(prompt)}, do_sample=False, eos_token_id={stop}, return_full_text=False))"
    )
    return f"python -c {shlex.quote(code)}"


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def print_summary(facts: dict[str, Any]) -> None:
    speed = facts["computed_tokens"] / facts["seconds"]
    out.print(f"\nTrained {facts['steps']:,} steps in {duration(facts['seconds'])}, at {speed:,.0f} tokens/s.")
    if facts["eval"]:
        table = Table("evaluation", box=None, pad_edge=False)
        for name in facts["eval"]:
            table.add_column(name, justify="right")
        for name, before in facts["eval"]["before"].items():
            table.add_row(name, f"{before:.4f}", f"{facts['eval']['after'][name]:.4f}")
        out.print(table)
    else:
        out.print(f"The last step's loss was {facts['loss']:.4f}. Set data.eval to compare before and after.")
    out.print(printable(f"The model is in {facts['model']}. Try it:\n  {facts['next']}"))
