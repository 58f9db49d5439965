"""Trains a case with Unsloth. Activation checkpointing, which it uses by default, is off wherever the case fits."""

from importlib import import_module

import torch

from benchmarks.gpu.cases import Task
from benchmarks.gpu.meter import Meter
from benchmarks.gpu.stages import Stage, enter, skip_without
from benchmarks.peers.job import RANK, SEED

_LONGEST_OF_THE_DATA = 4096  # tokens in a row that is not cut to a length


def main(task: Task) -> None:
    skip_without("unsloth")
    case = task.case
    enter(Stage.LOAD)  # importing Unsloth starts CUDA
    models = import_module("unsloth").FastLanguageModel  # before TRL and transformers, which it changes
    from benchmarks.gpu import peer_trainer

    meter = Meter(task, "transformers", "trl", "unsloth")
    checkpointing = "unsloth" if task.checkpointing else False
    model, tokenizer = models.from_pretrained(
        str(task.model_folder(case.model)),
        max_seq_length=max(task.workload.row_tokens, _LONGEST_OF_THE_DATA),
        dtype=torch.bfloat16 if task.on_gpu else torch.float32,
        load_in_4bit=case.method == "qlora",
        full_finetuning=case.method == "full",
        float32_mixed_precision=True if case.method == "full" else None,  # fp32 weights, as in the other tools
        use_gradient_checkpointing=checkpointing,
    )
    if case.method != "full":
        model = models.get_peft_model(
            model,
            r=RANK,
            lora_alpha=2 * RANK,
            target_modules=peer_trainer.linear_layers(model),
            target_parameters=peer_trainer.expert_weights(task),
            use_gradient_checkpointing=checkpointing,
            random_state=SEED,
        )
    peer_trainer.train(meter, model, tokenizer, settings={}, sft_settings={})


if __name__ == "__main__":
    main(Task.from_command_line())
