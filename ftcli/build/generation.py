"""This module builds the policy's VllmGenerator, which connects to a server or starts one."""

import os
import socket
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ftcli.build.config import BuildContext
from ftcli.build.data import DataSummary
from ftcli.engines.base import Engine
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError
from ftcli.forward.probe import PROBE_TEXT
from ftcli.generation import vllm_lora
from ftcli.generation.vllm import VllmGenerator, WeightCheck
from ftcli.generation.vllm_client import VllmClient
from ftcli.generation.vllm_process import running_server, server_command
from ftcli.model.carrying import stored_tensors
from ftcli.model.export import Exporter
from ftcli.recipe import compatibility
from ftcli.recipe.sampling import TrainingSampling
from ftcli.training.runner import ModelRunner


def build_vllm_generator(
    context: BuildContext,
    data: DataSummary,
    options: TrainingSampling,
    runner: ModelRunner,
    engine: Engine,
    exporter: Exporter,
) -> VllmGenerator:
    """Returns a generator for the recipe's vLLM server, which is sent weights in the type the policy computes in."""
    ranks = context.ranks
    closing = context.closing
    tokens = context.models.merger.tokens
    adapter = exporter.adapter.active_peft_config if exporter.adapter else None
    for feature, is_present in _features_for_vllm(adapter, exporter, ranks).items():
        if is_present:
            compatibility.require_compatible(context.recipe, feature)
    name = options.api_key_variable
    key = os.environ.get(name) if name else None
    if name and not key:
        raise InputError(f"The environment variable {name} is not set.\n  Set it to the vLLM server's API key.")
    folder = ranks.from_first(partial(_temporary_folder, options, closing))

    def start() -> str:
        context.observer.note(f"Starting vLLM on GPU {', '.join(map(str, options.gpus))}")
        dtype = str(exporter.trained_in).removeprefix("torch.")
        command = server_command(context.recipe.base_model, options, dtype, _longest(context, data), adapter)
        if context.recipe.trainer.replays_routing:
            command.append("--enable-return-routed-experts")
        return closing.enter_context(running_server(command, options.gpus, folder))

    client = VllmClient(options.url or ranks.from_first(start), options.timeout, key)
    server = VllmGenerator(
        client=client,
        runner=runner,
        probe=[*tokens.leading_ids, *tokens.encode(PROBE_TEXT)],
        weights=partial(engine.weights, trained_only=adapter is not None),
        save=replace(exporter, dtype=exporter.trained_in, rounds_to_nearest=True).save,
        folder=folder,
        base_model=client.base_model(),
        has_adapter=adapter is not None,
        check=WeightCheck(is_policy_fp32=exporter.trained_in == torch.float32),
    )
    closing.callback(server.close)
    server.resume()
    if options.temperature != 1 or options.top_k or options.top_p < 1:
        server.require_processed_log_probs()
    return server


def _features_for_vllm(adapter: Any, exporter: Exporter, ranks: Ranks) -> dict[compatibility.Feature, object]:
    """Returns whether the run has each feature that matters to vLLM and that its recipe does not show."""
    base = exporter.base
    features: dict[compatibility.Feature, object] = {}
    if adapter:
        features = {
            compatibility.WHOLE_MODULES: adapter.modules_to_save,
            compatibility.TOKEN_ROWS: adapter.trainable_token_indices,
            compatibility.EMBEDDING_LORA: vllm_lora.adapts_embeddings(exporter.model),
            compatibility.UNGATED_EXPERT_LORA: vllm_lora.has_unreadable_experts(adapter),
            compatibility.RENAMED_EXPERT_LORA: vllm_lora.has_renamed_experts(adapter, stored_tensors(base.spec)),
            compatibility.FP32_ADAPTER_ON_GPU: ranks.device.type == "cuda" and exporter.trained_in == torch.float32,
        }
    return features | {
        compatibility.GROWN_EMBEDDINGS: base.grown,
        compatibility.DEQUANTISED: base.dequantised_from,
        compatibility.SEVERAL_MACHINES: len(set(ranks.gather(socket.gethostname()))) > 1,
    }


def _temporary_folder(options: TrainingSampling, closing: ExitStack) -> Path:
    """Makes the folder for the weights. In a shared folder all may read it, as a server may run as another user."""
    folder = Path(closing.enter_context(tempfile.TemporaryDirectory(prefix="ftcli-", dir=options.shared_folder)))
    if options.shared_folder:
        folder.chmod(0o755)
    return folder


def _longest(context: BuildContext, data: DataSummary) -> int:
    """Returns the most tokens in a prompt with its sample. The user's code may add to a prompt without bound."""
    options = context.recipe.trainer
    longest = max(int(split.column("longest").max()) for split in data.splits) + options.longest_sample
    cap = context.models.merger.cap or longest
    is_known = not (context.recipe.data.streams or (options.agent_options and options.agent_options.takes_rows))
    if is_known:
        cap = min(longest, cap)
    return max(cap, 2 * len(context.models.merger.tokens.encode(PROBE_TEXT)))  # the check of the weights must fit too
