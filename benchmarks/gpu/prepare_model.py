"""Saves a random model with a published shape. prepare_rows.py adds the tokenizer."""

import json

import torch
from transformers import AutoConfig

from benchmarks.gpu.cases import OPERATIONS, SHAPES, Task, model_config
from benchmarks.gpu.stages import Stage, enter
from ftcli.commands.doctor.random_models import save_random
from ftcli.commands.doctor.speed import forward_operations


def main(task: Task) -> None:
    folder = task.model_folder(task.subject)
    if (folder / OPERATIONS).exists():  # which an earlier command wrote last
        return
    config = AutoConfig.for_model(SHAPES[task.subject].family, **model_config(task.subject, task.rehearse))
    enter(Stage.LOAD)
    save_random(config, folder, seed=0, device=torch.device("cuda" if task.on_gpu else "cpu"))
    operations = {"token": forward_operations(config, 1, 0), "scored_token": forward_operations(config, 0, 1)}
    (folder / OPERATIONS).write_text(json.dumps(operations))


if __name__ == "__main__":
    main(Task.from_command_line())
