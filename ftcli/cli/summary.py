"""What `train` says when it is done."""

import json
import math
import shlex
from typing import Any

from rich.table import Table
from rich.text import Text

from ftcli.builder import Outcome
from ftcli.cli.common import out, printable
from ftcli.cli.progress import duration


def summary(outcome: Outcome) -> dict[str, Any]:
    state, steps, evaluations = outcome.state, outcome.history.steps, outcome.history.evaluations
    facts = {
        "status": state["status"],
        "output_dir": str(outcome.folder.path),
        "steps": len(steps),
        "planned_steps": state["steps"],
    }
    if state["status"] == "stopped":
        return facts
    return facts | {
        "already_finished": outcome.already_finished,
        "model": str(outcome.folder.model),
        "model_step": state["model_step"],
        "seconds": sum(line["seconds"] for line in steps),
        "computed_tokens": sum(line["computed_tokens"] for line in steps),
        "loss": steps[-1]["loss"],
        "eval": {"before": evaluations[0], "after": evaluations[state["model_step"]]} if evaluations else None,
        "next": _next_command(outcome),
    }


def _next_command(outcome: Outcome) -> str:
    """A command that asks the saved model one of the data's own prompts, through stock transformers."""
    prepared = outcome.prepared
    prompt = prepared.splits[-1].shares[0].origin.store.summary.prompt or [{"role": "user", "content": "Hello"}]
    if isinstance(prompt, list) and not prepared.merger.renderer.template:
        prompt = prompt[-1]["content"]
    if prepared.base.scalar:
        return _scoring_command(outcome, prompt)
    args = prepared.merger.options.chat_template_args
    with_args = f", tokenizer_encode_kwargs={args!r}" if args and isinstance(prompt, list) else ""
    trust = ", trust_remote_code=True" if prepared.base.spec.trust_remote_code else ""
    folder, stop = _quoted(str(outcome.folder.model)), prepared.stop_ids
    imports, model = "from transformers import pipeline", folder + trust
    if prepared.base.grown and outcome.state["recipe"]["adapter"]:  # only peft's own loader makes room for new tokens
        imports += "; from peft import AutoPeftModelForCausalLM as Auto"
        model = f"Auto.from_pretrained({model}), tokenizer={folder}"
    code = (
        f'{imports}; ask = pipeline("text-generation", {model}); '
        f"print(ask({_quoted(prompt)}, do_sample=False, eos_token_id={stop}, return_full_text=False{with_args}))"
    )
    return f"python -c {shlex.quote(code)}"


def _scoring_command(outcome: Outcome, prompt: Any) -> str:
    prepared, folder = outcome.prepared, _quoted(str(outcome.folder.model))
    trust = ", trust_remote_code=True" if prepared.base.spec.trust_remote_code else ""
    if isinstance(prompt, list):
        args = "".join(f", {name}={value!r}" for name, value in prepared.merger.options.chat_template_args.items())
        chat = _quoted([*prompt, {"role": "assistant", "content": "I do not know."}])
        inputs = f'tokenizer.apply_chat_template({chat}, return_tensors="pt"{args})'
    else:
        inputs = f'tokenizer({_quoted(prompt + " I do not know.")} + tokenizer.eos_token, return_tensors="pt")'
    code = (
        "from transformers import AutoModelForSequenceClassification as Auto, AutoTokenizer; "
        f"model, tokenizer = Auto.from_pretrained({folder}{trust}), AutoTokenizer.from_pretrained({folder}{trust}); "
        f"print(model(**{inputs}).logits.item())"
    )
    return f"python -c {shlex.quote(code)}"


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def print_summary(facts: dict[str, Any]) -> None:
    if facts["status"] == "stopped":
        saved = "a checkpoint is saved" if facts["steps"] else "there was nothing to save"
        out.print(f"Stopped after step {facts['steps']:,} of {facts['planned_steps']:,}; {saved}.")
        out.print("Run the same command, without --overwrite or --resume-from, to resume.")
        return
    if facts["already_finished"]:
        out.print("This run has already finished. Pass --overwrite to train it again.")
    speed = facts["computed_tokens"] / facts["seconds"]
    out.print(f"\nTrained to step {facts['steps']:,} in {duration(facts['seconds'])}, at {speed:,.0f} tokens/s.")
    if facts["steps"] < facts["planned_steps"]:
        out.print(f"It stopped early, short of {facts['planned_steps']:,}, because evaluation was no longer improving.")
    if facts["model_step"] != facts["steps"]:
        out.print(f"The model is that of step {facts['model_step']:,}, which evaluated best.")
    if facts["eval"]:
        table = Table("evaluation", box=None, pad_edge=False)
        for name in facts["eval"]:
            table.add_column(name, justify="right")
        for name, before in facts["eval"]["before"].items():
            table.add_row(Text(printable(name)), f"{before:.4f}", f"{facts['eval']['after'].get(name, math.nan):.4f}")
        out.print(table)
    else:
        out.print(f"The last step's loss was {facts['loss']:.4f}. Set data.eval to compare before and after.")
    out.print(printable(f"The model is in {facts['model']}. Try it:\n  {facts['next']}"))
