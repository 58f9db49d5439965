"""Prints the device's name, its free memory and its rate on a large matrix product, as JSON."""

import json
import sys
from statistics import harmonic_mean

import torch

from ftcli.commands.doctor.speed import matrix_rates
from ftcli.engines.devices import choose_device
from ftcli.errors import InputError
from ftcli.memory.device import device_capacity
from ftcli.model.precision import has_bf16
from ftcli.recipe.schema import Device


def main(rehearse: bool) -> None:
    try:
        device = choose_device(Device.CPU if rehearse else Device.CUDA)
    except InputError as error:
        cause = str(error).partition("\n")[0].removeprefix("engine.device is cuda, and ")
        sys.exit(f"The benchmark needs a GPU, and {cause}\n  --rehearse runs it on the CPU, with tiny models.")
    if not rehearse and not has_bf16(device):
        sys.exit("The benchmark trains in bf16, which this GPU lacks.\n  `ftcli doctor` checks and times it in fp16.")
    memory = device_capacity(device)
    rates = matrix_rates(device, torch.float32 if rehearse else torch.bfloat16, seconds=0.2 if rehearse else 2)
    name = "CPU (a rehearsal)" if rehearse else torch.cuda.get_device_name(device)
    facts = {"device": name, "is_rehearsal": rehearse, "memory": memory, "matrix_rate": harmonic_mean(rates)}
    print(json.dumps(facts))


if __name__ == "__main__":
    main(rehearse="--rehearse" in sys.argv)
