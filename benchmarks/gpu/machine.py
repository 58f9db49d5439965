"""Prints the device's name, its free memory and its rate on a large matrix product, as JSON."""

import json
import sys
from statistics import harmonic_mean

import torch

from ftcli.engines.devices import choose_device, unusable_gpu
from ftcli.memory.device import device_capacity
from ftcli.model.precision import has_bf16
from ftcli.recipe.schema import Device
from ftcli.training.speed import matrix_rates


def main(rehearse: bool) -> None:
    device = choose_device(Device.AUTO, alone=False)
    on_gpu = device.type == "cuda"
    if not (on_gpu or rehearse):
        why = unusable_gpu() or "none is visible here.\n  --rehearse runs it on the CPU, with tiny models."
        sys.exit(f"The benchmark needs an NVIDIA GPU, and {why}")
    if on_gpu and not has_bf16(device):
        sys.exit("The benchmark trains in bf16, which this GPU lacks.\n  `ftcli doctor` checks and times it in fp16.")

    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    facts = {"device": name + " (a rehearsal)" * rehearse, "on_gpu": on_gpu, "is_rehearsal": rehearse}
    facts["memory"] = device_capacity(device)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    rates = matrix_rates(device, dtype, *((256, 0.1) if rehearse else (8192, 2)))
    print(json.dumps(facts | {"matrix_rate": harmonic_mean(rates)}))


if __name__ == "__main__":
    main(rehearse="--rehearse" in sys.argv)
