"""Saves a random model with a published shape. prepare_rows.py adds the tokenizer."""

import json

import torch
from transformers import AutoConfig

from benchmarks.gpu.cases import OPERATIONS, SHAPES, Task, model_config
from benchmarks.gpu.stages import Stage, enter
from ftcli.commands.doctor.random_models import save_random, skeleton
from ftcli.training.speed import ForwardCost


def main(task: Task) -> None:
    folder = task.model_folder(task.subject)
    if (folder / OPERATIONS).exists():  # which an earlier command wrote last
        return
    config = AutoConfig.for_model(SHAPES[task.subject].family, **model_config(task.subject, task.rehearse))
    enter(Stage.LOAD)
    save_random(config, folder, seed=0, device=torch.device("cuda" if task.on_gpu else "cpu"))
    cost = ForwardCost.of(skeleton(config))
    operations = {"token": cost.per_token, "scored_token": cost.per_target}
    (folder / OPERATIONS).write_text(json.dumps(operations))


if __name__ == "__main__":
    main(Task.from_command_line())
