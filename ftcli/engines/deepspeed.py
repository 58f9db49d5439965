"""DeepSpeed ZeRO 1, 2 and 3, with a config derived from the recipe and our own optimizer.

DeepSpeed does not count micro-batches for us: any number of backward passes precede a step. Weights stay in the types
that they were loaded in, under the Scorer's autocast, as on ddp. The exception is full fine-tuning in bf16 at stages
2 and 3, where DeepSpeed's bf16 mode halves what is gathered and keeps the fp32 master itself.
"""

import inspect
import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ftcli.data.packing import Batch
from ftcli.engines.base import Engine, Read, Setup, Sharding, filler
from ftcli.engines.ranks import slice_of_elements
from ftcli.model.structure import head_of, shape_of
from ftcli.optim.two_stage import WEIGHT
from ftcli.recipe.schema import DeepSpeed, Offload
from ftcli.runs.checkpoints import Shard

SHARD_ABOVE = 100_000  # at stage 3, smaller parameters stay gathered between uses


def _import_deepspeed() -> Any:
    os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed

    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # at every gather
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # Spares a compilation of over a minute, of an optional CPU kernel. The name is internal, so it may go.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    return deepspeed


def zero_config(options: DeepSpeed, max_grad_norm: float | None, bf16: bool, on_gpu: bool) -> dict[str, Any]:
    """Returns DeepSpeed's config for the recipe's ZeRO stage and offloading."""
    overlaps = on_gpu and options.zero_stage > 1  # at stage 1, DeepSpeed overlaps only if it counts the micro-batches
    zero: dict[str, Any] = {"stage": options.zero_stage, "overlap_comm": overlaps}
    if options.zero_stage == 3:
        zero["stage3_param_persistence_threshold"] = SHARD_ABOVE
    if options.offload != Offload.NONE:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    if options.offload == Offload.ALL:
        zero["offload_param"] = {"device": "cpu", "pin_memory": on_gpu}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": max_grad_norm or 0.0,  # DeepSpeed's own default is 1
        "bf16": {"enabled": bf16, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _partition(parameter: Any, sharder: Any, ranks: int) -> None:
    """Leaves this rank its stage 3 shard of one parameter, cut from the values that this rank has.

    DeepSpeed's public way takes a whole module at once, and gives every rank the first rank's values.
    """
    sharder._convert_to_deepspeed_param(parameter)
    parameter.partition()
    assert parameter.ds_tensor.numel() == -(-parameter.ds_numel // ranks), "ZeRO-3 cuts weights in another way"


def _with_input_gradient(module: torch.nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Makes a module's hidden states a positional input that needs a gradient. It is a forward pre-hook.

    Stage 3 reduces the gradients of a module that it gathers whole once the gradient of a positional input is ready.
    If no such input needs a gradient, it reduces them before they exist.
    """
    if not inputs:
        name = list(inspect.signature(type(module).forward).parameters)[1]
        named = dict(named)
        inputs = (named.pop(name),)
    if torch.is_grad_enabled() and not inputs[0].requires_grad:
        inputs = (inputs[0].detach().requires_grad_(), *inputs[1:])
    return inputs, named


class DeepSpeedEngine(Engine):
    """An engine that shards the optimizer's state with ZeRO. Stage 2 shards the gradients too, and stage 3 the weights.

    DeepSpeed gives a parameter that stage 3 has sharded attributes whose names begin with `ds_`.
    """

    def __init__(
        self,
        setup: Setup,
        options: DeepSpeed,
        has_adapter: bool,
        whole_modules: Sequence[torch.nn.Module],
        loose_parameters: Sequence[Tensor],
    ) -> None:
        """Shards the model. Stage 3 gathers a weight only while its module is called, so it is told the exceptions.

        The parts of `whole_modules` are called a varying number of times, or never, so they are gathered together.
        `loose_parameters` are read without their module being called, so they are gathered for the whole pass.
        """
        scorer = setup.scorer
        ranks = setup.ranks
        self.deepspeed = _import_deepspeed()
        self.deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
        bf16 = scorer.compute_dtype == torch.bfloat16 and not has_adapter and options.zero_stage > 1
        config = zero_config(options, setup.max_grad_norm, bf16, on_gpu=ranks.device.type == "cuda")
        # Buckets are allocated whole, and DeepSpeed's default is 2 GB whatever is trained.
        trained = sum(parameter.numel() for parameter in scorer.parameters() if parameter.requires_grad)
        config["zero_optimization"]["reduce_bucket_size"] = min(2 * trained, 100_000_000)
        unrounded = self._place(setup, options, config, bf16)
        if options.zero_stage == 3:
            for module in whole_modules:
                self.deepspeed.utils.set_z3_leaf_module(module, True)
            head = head_of(scorer.model)  # the chunked head reads its weights without calling it
            for parameter in (*(head.parameters() if head else ()), *loose_parameters):
                self.deepspeed.zero.register_external_parameter(scorer, parameter)
        super().__init__(setup)
        self.engine, self.zero, _, _ = self.deepspeed.initialize(model=scorer, optimizer=self.optimizer, config=config)
        for module in filter(self.deepspeed.utils.z3_leaf_module, scorer.modules()):
            module.register_forward_pre_hook(_with_input_gradient, prepend=True, with_kwargs=True)
        whole_bytes = sum(getattr(p, "ds_numel", 0) * p.element_size() for p in scorer.parameters())
        self.sharding = Sharding(whole_bytes, self._gathered if options.zero_stage == 3 else nullcontext)
        self._needs_relinking = hasattr(self.zero, "_hp_optimizer_states_linked")
        # DeepSpeed made its fp32 master from the bf16 copy, so put back the bits that rounding lost.
        for parameter, local in unrounded.items():
            self.write(parameter, WEIGHT, torch.cat(ranks.gather(local)))

    def _place(self, setup: Setup, options: DeepSpeed, config: dict[str, Any], bf16: bool) -> dict[Tensor, Tensor]:
        """Moves the weights to the devices, and returns this rank's fp32 slice of each trained weight that bf16 rounds.

        There are none for a base model that is stored in bf16. At stage 3 a parameter is sharded as soon as it arrives,
        so that no device ever holds the whole model.
        """
        scorer = setup.scorer
        ranks = setup.ranks
        fill = filler(scorer, ranks)
        fill(scorer.buffers())
        unrounded: dict[Tensor, Tensor] = {}
        sharder = None
        if options.zero_stage == 3:
            remote = "cpu" if options.offload == Offload.ALL else None
            sharder = self.deepspeed.zero.Init(config_dict_or_path=config, remote_device=remote)
        for parameter in scorer.parameters():
            fill([parameter])
            if bf16 and parameter.requires_grad:
                local = parameter.data.flatten()[slice_of_elements(parameter.shape, ranks.rank, ranks.size)]
                is_rounded = not torch.equal(local.bfloat16().float(), local)
                if any(ranks.gather(is_rounded)):  # all ranks must agree, since putting it back is collective
                    unrounded[parameter] = local.to("cpu", copy=True)
            if bf16:
                parameter.data = parameter.data.bfloat16()
            if sharder is not None:
                _partition(parameter, sharder, ranks.size)
        return unrounded

    def score(self, work: Any, *args: Any, **kwargs: Any) -> Any:
        # Stage 3 searches what a forward pass returns. It must see a batch's scores, to gather the head again for the
        # backward pass. But it fails on objects that it does not know, so a function's result goes round it.
        if isinstance(work, Batch):
            return self.engine(work, *args, **kwargs)
        results = []
        self.engine(lambda scorer: results.append(work(scorer)))
        return results[0]

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.ranks.size)  # DeepSpeed averages over ranks, and the sum is wanted

    def _step(self, loss_scale: float) -> float:
        self.engine.step()
        if self._needs_relinking and not self.zero.overflow:
            # Stages 1 and 2 map parameters to optimizer state once, when only the first group has any yet.
            self.zero._hp_optimizer_states_linked = self._needs_relinking = False
            self.zero._lazy_init_hp_params_optimizer_state()
        if self.zero.overflow:
            return math.inf
        return float(self.engine.get_global_grad_norm())

    @contextmanager
    def outside_a_step(self) -> Iterator[None]:
        # Stage 3 reduces a block of experts' gradients in a hook on any backward pass, and has no switch for that.
        handles = getattr(self.zero, "_leaf_module_hooks", [])
        hooks = [handle.hooks_dict_ref().pop(handle.id) for handle in handles]
        yield
        for handle, hook in zip(handles, hooks, strict=True):
            handle.hooks_dict_ref()[handle.id] = hook
        self.engine.empty_partition_cache()  # the weights that are still gathered

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        """Keeps every weight gathered. Stage 3's hooks would release a module's after its pass, so they are muted."""
        offload = self.zero.parameter_offload
        handles = [offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks]
        hooks = [(handle.hooks_dict_ref(), handle.id) for handle in handles]
        before = [table[key] for table, key in hooks]
        self.engine.empty_partition_cache()
        with self.deepspeed.zero.GatheredParameters(list(self.scorer.parameters())):
            try:
                for table, key in hooks:
                    table[key] = lambda *_: None
                yield
            finally:
                for (table, key), hook in zip(hooks, before, strict=True):
                    table[key] = hook

    def read(self, tensor: Tensor, slot: str = WEIGHT) -> Tensor:
        value: Tensor
        if slot != WEIGHT:
            value = self.deepspeed.utils.safe_get_full_optimizer_state(tensor, slot)
        elif tensor.requires_grad:
            value = self.deepspeed.utils.safe_get_full_fp32_param(tensor)
        else:
            with self.deepspeed.zero.GatheredParameters([tensor]):  # a frozen weight has no fp32 master
                value = tensor.detach().clone()
        return value.detach()

    def write(self, parameter: Tensor, slot: str, value: Tensor) -> None:
        utils = self.deepspeed.utils
        value = value.reshape(shape_of(parameter)).to(self.ranks.device)
        if hasattr(parameter, "ds_id"):  # the setters for whole tensors fail on a size that the ranks do not divide
            self._set_local(parameter, slot, value.flatten()[self._slice(parameter)])
        elif slot == WEIGHT:
            utils.safe_set_full_fp32_param(parameter, value)
        else:
            utils.safe_set_full_optimizer_state(parameter, value, slot)
        if slot == WEIGHT:  # the copy that computes, besides the master
            with self.deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                parameter.data.copy_(value)

    def _shard(self, parameter: Tensor, slot: str) -> Shard:
        if not hasattr(parameter, "ds_id"):
            # Stages 1 and 2 cut flat buffers across parameters, so the tensor is gathered and cut again.
            shard = super()._shard(parameter, slot)
            return shard._replace(values=shard.values.clone())  # or it would hold on to the gathered tensor
        key = None if slot == WEIGHT else slot
        # The public getters would move an offloaded partition to the GPU, and saving would copy it back.
        padded, _ = self.zero._get_fp32_opt_state_partition(parameter, release_swap_buffers=True, optim_state_key=key)
        elements = self._slice(parameter)
        return Shard(padded.detach()[: elements.stop - elements.start], elements.start, shape_of(parameter).numel())

    def _load(self, parameter: Any, slot: str, read: Read) -> None:
        if getattr(parameter, "ds_persist", True):  # it is whole on every rank
            super()._load(parameter, slot, read)
            return
        local = read(self._slice(parameter))
        self._set_local(parameter, slot, local)
        if slot == WEIGHT:  # the copy that computes, besides the master
            parameter.ds_tensor.data[: len(local)] = local

    def _slice(self, parameter: Tensor) -> slice:
        """Returns the elements of the flattened parameter that this rank holds at stage 3."""
        return slice_of_elements(shape_of(parameter), self.ranks.rank, self.ranks.size)

    def _set_local(self, parameter: Any, slot: str, local: Tensor) -> None:
        """Sets this rank's stage 3 shard of a slot. DeepSpeed pads the last ranks' shards to the size of the rest."""
        padded = torch.nn.functional.pad(local, (0, parameter.ds_tensor.numel() - len(local)))
        if slot == WEIGHT:
            self.deepspeed.utils.safe_set_local_fp32_param(parameter, padded)
        else:
            self.deepspeed.utils.safe_set_local_optimizer_state(parameter, padded, slot)
