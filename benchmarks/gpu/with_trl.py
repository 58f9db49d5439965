"""Trains a case with TRL, with Liger's kernels, FlashAttention and padding-free batches."""

from importlib.util import find_spec
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks.gpu import peer_trainer
from benchmarks.gpu.cases import Task
from benchmarks.gpu.meter import Meter
from benchmarks.gpu.stages import Stage, enter, skip_without
from benchmarks.peers.job import RANK, SEED


def load(task: Task) -> Any:
    """Returns the model with its adapter. Weights that train are in fp32, as they are in ftcli."""
    case = task.case
    compute_dtype = torch.bfloat16 if task.on_gpu else torch.float32
    options: dict[str, Any] = {
        "dtype": torch.float32 if case.method == "full" else compute_dtype,
        "device_map": "cuda" if task.on_gpu else "cpu",
        # grpo and dpo pad their rows, and FlashAttention would take the padding out again in every layer.
        "attn_implementation": "flash_attention_2" if task.workload.trainer == "sft" and task.on_gpu else "sdpa",
    }
    if case.method == "qlora":
        four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_compute_dtype=compute_dtype, **four_bits
        )
    model = AutoModelForCausalLM.from_pretrained(task.model_folder(case.model), **options)
    if case.method == "full":
        return model

    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=peer_trainer.linear_layers(model),
        target_parameters=peer_trainer.expert_weights(task),
    )
    torch.manual_seed(SEED)  # so that LoRA starts from ftcli's values
    return get_peft_model(model, lora)


def main(task: Task) -> None:
    if not task.rehearse:
        skip_without("liger_kernel")
    has_liger = task.on_gpu and find_spec("liger_kernel") is not None
    meter = Meter(task, "transformers", "trl", *["liger_kernel"] * has_liger)
    enter(Stage.LOAD)
    tokenizer = AutoTokenizer.from_pretrained(task.model_folder(task.case.model))
    sft_settings = {
        "padding_free": task.case.model != "hybrid",  # whose convolutions would need causal-conv1d to keep rows apart
        "activation_offloading": task.case.is_context and task.on_gpu,
    }
    settings: dict[str, Any] = {"use_liger_kernel": has_liger}
    if task.case.model == "experts":  # Liger's experts do not work under peft's LoRA
        settings["liger_kernel_config"] = {"swiglu": False}
    peer_trainer.train(meter, load(task), tokenizer, settings, sft_settings)


if __name__ == "__main__":
    main(Task.from_command_line())
