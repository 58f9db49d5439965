"""This module starts a vLLM server on loopback for one run, and ends it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ftcli.errors import RunError
from ftcli.generation.vllm_client import VllmClient
from ftcli.generation.vllm_lora import lora_flags
from ftcli.http_client import WebError
from ftcli.processes import LOOPBACK, free_port, started
from ftcli.recipe.models import BaseModel
from ftcli.recipe.sampling import TrainingSampling

_LOADING = 3600  # seconds


def server_command(model: BaseModel, options: TrainingSampling, dtype: str, length: int, adapter: Any) -> list[str]:
    """Returns the command that starts the server, without its address.

    `length` is the longest prompt with its sample, and `adapter` any peft config.
    """
    command = ["vllm", "serve", model.name, "--dtype", dtype, "--max-model-len", str(length)]
    command += ["--tensor-parallel-size", str(len(options.gpus))]
    command += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    if model.revision:
        command += ["--revision", model.revision]
    if model.trust_remote_code:
        command.append("--trust-remote-code")
    if adapter:
        command += [*lora_flags(adapter), "--max-loras", str(1 + options.ahead)]
    return command + options.server_arguments


@contextmanager
def running_server(command: list[str], gpus: list[int], folder: Path) -> Iterator[str]:
    """Runs the server while the context lasts, and yields its URL once it answers. It logs to a file in `folder`."""
    port = free_port()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    # The recipe numbers the GPUs among those that this process sees.
    devices = [visible[gpu] if gpu < len(visible) and visible[0] else str(gpu) for gpu in gpus]
    environment = {
        "CUDA_VISIBLE_DEVICES": ",".join(devices),
        "PYTORCH_CUDA_ALLOC_CONF": "",  # ours is for training
        "VLLM_HOST_IP": LOOPBACK,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_SERVER_DEV_MODE": "0" if "--enable-lora" in command else "1",  # reloading full weights needs it
        "VLLM_NO_USAGE_STATS": "1",
    }
    client = VllmClient(f"http://{LOOPBACK}:{port}", timeout=10)
    with started([*command, "--host", LOOPBACK, "--port", str(port)], folder, environment) as (process, log):
        deadline = time.monotonic() + _LOADING
        while not _is_up(client):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RunError(
                    f"vLLM did not start: {_cause(log)}\n  Its whole output shows if you run: {' '.join(command)}"
                )
            time.sleep(0.2)
        try:
            yield client.url
        except RunError as error:
            if process.poll() is None:
                raise
            raise RunError(f"vLLM has ended: {_cause(log)}\n  Run the same command to resume.") from error


def _is_up(client: VllmClient) -> bool:
    with suppress(WebError):
        client.send("/health", None)
        return True
    return False


def _cause(log: Path) -> str:
    """Returns the first exception in the log, or else its last line. Later ones only say that the engine failed."""
    text = log.read_text(encoding="utf-8", errors="replace")
    exceptions = re.findall(r"\b\w+Error: .*", text.partition("Traceback")[2])
    return str([*exceptions, text.strip().rpartition("\n")[2]][0])[:300] or "it printed nothing"
