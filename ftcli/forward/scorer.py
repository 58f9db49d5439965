"""The root module: a micro-batch goes in, and a score for each of its targets comes out."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ftcli.data.example import Example
from ftcli.data.packing import Batch, Indices, SharedPrefix, Targets, unscored_tree
from ftcli.forward.active_optimizations import ActiveOptimizations
from ftcli.forward.attention.plan import GPU_KERNELS, AttentionPlan
from ftcli.forward.context import ForwardContext, RecurrentStates
from ftcli.forward.extension import Extension
from ftcli.forward.head.chunks import Readout, each_score, weighted_sums
from ftcli.forward.head.logits import Head, chunked_head, stock_head
from ftcli.forward.prefix_cache import PrefixCache
from ftcli.forward.token_dedup import Repeats
from ftcli.forward.transfer import on_device
from ftcli.model.positions import reset_dynamic_rope_in_each_pass
from ftcli.model.structure import body_of, is_bidirectional, predicts_tokens, recompute_without_dropout

Score = Callable[..., Any]  # calls a Scorer, through its engine


class Scores(NamedTuple):
    """One entry for each target, in the order of `Batch.targets`."""

    log_probs: Tensor  # in fp32. A Readout gives what it reads here, and any other head its output or a row of them
    extra: Tensor  # see Readout
    weights: Tensor


def sequence_totals(scores: Scores, batch: Batch) -> Tensor:
    """Returns the weighted sum of each sequence's scores in fp32: [sequences], or [sequences, outputs]."""
    # Each sequence's scores are laid out in a row and summed. A scatter would add in another order each time on a GPU.
    rows = batch.targets.sequence
    outputs = scores.log_probs.shape[1:]
    values = scores.weights.view(-1, *[1] * len(outputs)) * scores.log_probs
    counts = np.bincount(rows, minlength=len(batch.sequences))
    width = int(counts.max())
    columns = batch.targets.order - (np.cumsum(counts) - counts)[rows]
    places = on_device(rows * width + columns, values.device)
    table = values.new_zeros(len(counts) * width, *outputs).index_copy(0, places, values)
    return table.view(len(counts), width, *outputs).sum(1)


@dataclass
class _Mode:
    """What a Scorer needs to switch its model between training and evaluation."""

    checkpointed_without_dropout: list[nn.Module] | None  # the checkpointed layers; None if dropout is wanted
    latest: tuple[bool, bool] | None = None  # the mode that was asked for, and the mode that the model got


class Scorer(nn.Module):
    """A language model as a function from a Batch to its targets' log-probabilities. Engines wrap this module.

    A sharded engine gathers the weights only within `forward`. So `prepare`, `head` and `run_body` may be called only
    from a function that was given to `forward`.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        extensions: Sequence[Extension] = (),
        dropout: bool = True,
        warn: Callable[[str], None] = lambda text: None,
    ) -> None:
        super().__init__()
        self.model = model
        self.config = model.config.get_text_config(decoder=True)
        self.device = device
        self.compute_dtype = dtype
        self.extensions = extensions
        self.optimizations = ActiveOptimizations(model, warn, may_repeat_layers=self.ranks_per_batch == 1)
        self.context: ForwardContext | None = None  # of the latest pass, until `end_pass`
        self._mode = _Mode(None if dropout else recompute_without_dropout(model))
        reset_dynamic_rope_in_each_pass(model)
        for extension in extensions:
            extension.attach(model, device)

    @cached_property
    def predicts_tokens(self) -> bool:
        """Whether it is a language model. Any other model is read at each target, and not at the token before."""
        return predicts_tokens(self.model)

    @property
    def ranks_per_batch(self) -> int:
        """How many ranks compute each micro-batch together."""
        return math.prod(extension.ranks_per_batch for extension in self.extensions)

    def train(self, mode: bool = True) -> "Scorer":
        """Sets training mode. Without dropout the model stays in evaluation mode, which turns off every kind of it."""
        checkpointed = self._mode.checkpointed_without_dropout
        if self._mode.latest != (mode, self.model.training):  # setting it takes the host a sixth of a LoRA step
            super().train(mode and checkpointed is None)
            for layer in checkpointed or ():  # transformers checkpoints a layer only in training mode
                layer.training = mode
            self._mode.latest = mode, self.model.training
        return self

    def forward(
        self, work: Batch | Callable[["Scorer"], Any], readout: Readout | None = None, summed: bool = False
    ) -> Any:
        """Returns a batch's Scores. Given a function in place of a batch, it calls that with the weights gathered.

        With `summed`, a language model returns the weighted sums of `log_probs` and `extra`, which is faster, and then
        `log_probs` without a gradient.
        """
        is_half = self.compute_dtype != torch.float32
        with torch.autocast(self.device.type, self.compute_dtype if is_half else None, enabled=is_half):
            if not isinstance(work, Batch):
                return work(self)
            context = self.prepare_scoring(work)
            context.scores = self._score(context, readout or Readout(), summed)
            self._after_forward(context)
        if summed:
            return context.scores
        log_probs, extra = context.scores
        return Scores(log_probs, extra, on_device(work.targets.weights, self.device))

    def _score(self, context: ForwardContext, readout: Readout, summed: bool) -> tuple[Tensor, ...]:
        targets = context.targets
        assert targets is not None
        if not self.predicts_tokens:
            outputs = self._outputs(context, targets).squeeze(-1)
            return outputs, outputs.new_zeros(len(outputs), dtype=torch.bool)
        if context.target_range:
            readout = readout.for_targets(context.target_range)
        read = weighted_sums if summed else each_score
        return read(self.head(context, targets.distinct.source), readout, targets, self.optimizations.compiler)

    def _outputs(self, context: ForwardContext, targets: Targets) -> Tensor:
        """Returns [targets, outputs] in fp32: the logits of a model's head, or its hidden states if it has no head."""
        if body_of(self.model) is not self.model and is_bidirectional(self.config):  # its head pools a row by itself
            logits: Tensor = self.model(**context.model_kwargs).logits
            return logits.float()[on_device(targets.sequence, self.device)]
        hidden = self._hidden_states(context, targets.source)[on_device(targets.source, self.device)].float()
        if not hasattr(self.model, "score"):
            return hidden
        with torch.autocast(self.device.type, enabled=False):
            return F.linear(hidden, self.model.score.weight.float())

    def run_body(self, batch: Batch) -> ForwardContext:
        """Passes the batch through the model without its head, and returns the context with what was measured."""
        context = self.prepare_scoring(batch)
        self._hidden_states(context)
        self._after_forward(context)
        return context

    def head(self, context: ForwardContext, rows: Indices, copy_weights: bool = False) -> Head:
        """Runs the model, and returns the Head that makes the logits at `rows` of its flattened input.

        With `copy_weights`, the Head can still be used after a sharded model has released its weights.
        """
        index = on_device(rows, self.device)
        if "chunked_head" not in self.optimizations:
            return stock_head(self.model(**context.model_kwargs, use_cache=False).logits.flatten(0, 1)[index])
        hidden = self._hidden_states(context, rows)[index]
        head = chunked_head(self.model.get_output_embeddings(), self.config, hidden, copy_weights)
        if "liger" in self.optimizations:
            return replace(head, cross_entropy=self.optimizations.cross_entropy)
        return head

    def _hidden_states(self, context: ForwardContext, read_rows: Indices | None = None) -> Tensor:
        """Runs the model without its head, and returns [tokens, width]. Given `read_rows`, only those are valid."""
        optimizations = self.optimizations
        if "training_graphs" in optimizations and context.attention and torch.is_grad_enabled():
            replayed = optimizations.replay.run(context.model_kwargs, context.outputs)
            if replayed is not None:
                context.is_replayed = True
                return replayed
        if read_rows is not None and context.attention and "last_layer" in optimizations:
            ids = context.model_kwargs["input_ids"]
            optimizations.last_layer.compute_only(read_rows, ids, others_are_compiled="compile" in optimizations)
        hidden: Tensor = body_of(self.model)(**context.model_kwargs, use_cache=False)[0]
        return hidden.flatten(0, 1)

    def prepare_scoring(self, batch: Batch) -> ForwardContext:
        """Readies the model for a pass that scores the batch's targets, and returns the context of that pass."""
        return self.prepare(batch, batch.targets, is_compiled="compile" in self.optimizations)

    def prepare(
        self,
        batch: Batch | None,
        targets: Targets | None = None,
        recurrent_states: RecurrentStates | None = None,
        is_compiled: bool = False,
    ) -> ForwardContext:
        """Readies the model and the extensions for a pass, and returns its context, with the model's arguments.

        Sampling gives no targets, and a step of decoding gives no batch either.
        """
        if batch and batch.prefix and self not in batch.prefix.caches:
            batch.prefix.caches[self] = self._compute_prefix(batch.prefix, batch.step_tokens)
        optimizations = self.optimizations
        optimizations.set_attention(is_tree=batch.is_tree if batch else recurrent_states is not None)
        optimizations.compiler.is_on = is_compiled
        optimizations.is_fp8_on = "fp8" in optimizations and bool(batch and batch.step_tokens)
        optimizations.last_layer.compute_all()
        optimizations.token_dedup.repeats = None  # an extension may run modules of the model on other inputs

        context = ForwardContext(self.model, self.device, optimizations, batch, targets, recurrent_states)
        self.drop_pass()
        self.context = context
        if batch:
            self._add_inputs(context, batch)
        for extension in self.extensions:
            extension.before_forward(context)
        if batch and batch.first_occurrences is not None:
            optimizations.token_dedup.repeats = Repeats.among(batch.first_occurrences, self.device)
        return context

    def _add_inputs(self, context: ForwardContext, batch: Batch) -> None:
        kwargs = context.model_kwargs
        kwargs["input_ids"] = on_device(batch.input_ids, self.device)
        kwargs["attention_mask"] = on_device(batch.mask, self.device)
        if batch.token_types is not None and is_bidirectional(self.config):
            kwargs["token_type_ids"] = on_device(batch.token_types, self.device)
        if batch.positions is None or batch.ends is None:
            return
        optimizations = self.optimizations
        kernels = optimizations.names & {"cascade", *GPU_KERNELS}
        if context.targets is None:  # a sampler's prompts would not repay compiling or planning a kernel for them
            kernels -= {"flex", "cudnn"}
        plan = AttentionPlan(
            batch.positions,
            batch.ends,
            kernels,
            kinds=optimizations.attention_kinds,
            on_failure=optimizations.give_up_kernel if optimizations.is_verified else None,
        )
        if batch.prefix:
            cache = batch.prefix.caches[self]
            plan.prefix_length = len(cache.ids)
            plan.wrappers.append(cache.prepend_keys)
            if batch.ends_prefix:
                context.finished_activations.append(cache.activation)
        kwargs["position_ids"] = on_device(batch.positions[None], self.device)
        kwargs["ftcli_tree"] = context.attention = plan

    def _compute_prefix(self, prefix: SharedPrefix, step_tokens: int) -> PrefixCache:
        cache = PrefixCache(prefix.ids)
        context = self.prepare_scoring(replace(unscored_tree([prefix.ids]), step_tokens=step_tokens))
        assert context.attention is not None
        context.attention.wrappers.append(cache.keep_keys)
        self._hidden_states(context)
        self._after_forward(context)
        cache.keep_results(context)
        return cache

    def _after_forward(self, context: ForwardContext) -> None:
        for extension in self.extensions:
            extension.after_forward(context)
        if context.batch and context.batch.prefix:
            context.batch.prefix.caches[self].add_results(context, len(context.batch.sequences))

    def begin_passes(self, micro_batches: Sequence[Sequence[Example]], upcoming: Iterable[Example]) -> None:
        """Tells the extensions the examples of this rank's coming passes, and those of its next step."""
        for extension in self.extensions:
            extension.begin_passes(micro_batches, upcoming)

    def end_pass(self) -> None:
        """Ends the latest pass after its backward pass, and runs that of each activation that no later pass reads."""
        context = self.context
        self.drop_pass()
        self.optimizations.last_layer.compute_all()  # a checkpointed prefix is computed again, with all its tokens
        if context is None:
            return
        for activation in context.finished_activations:
            activation.backward()
        batch = context.batch
        if batch and batch.prefix and batch.ends_prefix:
            del batch.prefix.caches[self]

    def drop_pass(self) -> None:
        """Forgets the latest pass, and so frees its tensors. Call it after a pass that has run out of memory."""
        if self.context:
            self.context.hooks.close()
        self.context = None

    @contextmanager
    def fixed_weights(self, is_gathered: bool = False) -> Iterator[None]:
        """Tells the extensions that no weight changes meanwhile. `is_gathered` says that no pass needs another rank."""
        self.optimizations.replay.release()  # sampling needs the memory
        with ExitStack() as stack:
            for extension in self.extensions:
                stack.enter_context(extension.fixed_weights(is_gathered))
            yield
        self.drop_pass()  # it may hold a sampling cache

    def stock_model(self) -> Any:
        """Returns the model, ready to be called directly as transformers made it, until the next pass is prepared."""
        self.prepare(None)
        return self.model
