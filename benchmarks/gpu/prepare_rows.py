"""Learns a tokenizer from the data, and writes each workload's rows. The peers get the tokens that ftcli makes."""

import json
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from transformers import AutoConfig

import ftcli
from benchmarks.gpu.cases import SHAPES, SOURCES, WORKLOADS, Task, Workload, model_config
from ftcli.commands.doctor.random_models import byte_tokenizer

_VOCABULARY = 16384  # on this data, a token then has about as many letters as a published tokenizer's
_WARM_UP_TOKENS = 8192


def passages(text: str, workload: Workload, tokenizer: Any) -> list[dict[str, str]]:
    """Cuts rows from plain text. With the template, each is a few tokens short of the workload's length."""
    tokens = cycle(tokenizer.encode(text))
    rows = []
    for number in range(workload.batch_size * workload.epoch_steps):
        prompt = f"Recite part {number}."
        unanswered = [{"role": "user", "content": prompt}, {"role": "assistant", "content": ""}]
        is_warm_up = workload.is_context and number == 0
        length = min(workload.row_tokens // 2, _WARM_UP_TOKENS) if is_warm_up else workload.row_tokens
        room = length - len(tokenizer.apply_chat_template(unanswered)["input_ids"])
        passage = islice(tokens, room - 2)  # its ends may be tokenised differently alone
        rows.append({"prompt": prompt, "completion": tokenizer.decode(list(passage))})
    return rows


def write_workload(workload: Workload, source: Path, folder: Path, model: Path, tokenizer: Any) -> None:
    """Writes exactly an epoch's rows. A row that ftcli drops, such as an identical pair, reaches no tool."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = folder / "rows.jsonl"
    count = workload.batch_size * workload.epoch_steps
    if workload.row_tokens:
        lines = [json.dumps(row).encode() for row in passages(source.read_text(), workload, tokenizer)]
    else:
        lines = source.read_bytes().splitlines()[: 2 * count]

    if workload.trainer != "grpo":
        rows.write_bytes(b"\n".join(lines))
        recipe = {"base_model": str(model), "data": {"train": str(rows)}, "trainer": {"type": workload.trainer}}
        dump = Path(f"{folder.name}.jsonl").absolute()
        ftcli.preprocess(recipe | {"output_dir": str(dump.with_suffix(""))}, dump=dump, observer=ftcli.Observer())
        examples = dump.read_bytes().splitlines()[:count]
        (folder / "tokens.jsonl").write_bytes(b"\n".join(examples))
        line_numbers = [int(json.loads(example)["source"].rpartition(":")[2]) for example in examples]
        lines = [lines[number - 1] for number in line_numbers]
    if len(lines) < count:
        raise SystemExit(f"{source} has {len(lines)} usable rows, and {count} are needed")
    rows.write_bytes(b"\n".join(lines[:count]))


def main(task: Task) -> None:
    data = Path(task.subject)
    settings = model_config("1b", task.rehearse)
    vocabulary = min(_VOCABULARY, settings["vocab_size"])
    tokenizer = byte_tokenizer([str(data / source) for source in SOURCES], vocabulary)
    for model in SHAPES:
        tokenizer.save_pretrained(task.model_folder(model))

    # A dry run needs only a config, so it does not wait for a model's weights.
    weightless = Path("weightless").absolute()
    tokenizer.save_pretrained(weightless)
    AutoConfig.for_model(SHAPES["1b"].family, **settings).save_pretrained(weightless)
    for name, workload in WORKLOADS.items():
        write_workload(task.sized(workload), data / workload.source, task.workload_folder(name), weightless, tokenizer)


if __name__ == "__main__":
    main(Task.from_command_line())
