"""The root module: a batch in, a score for each of its targets out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ftcli.data.branches import CALL_COST, leaves, path_to, plan_calls
from ftcli.data.encode.image_processor import ImageProcessor
from ftcli.data.packing import Batch, Indices, Layout, SharedPrefix, Targets, unscored_tree
from ftcli.errors import first_line
from ftcli.forward.attention import dispatch as attention
from ftcli.forward.attention.dispatch import TwoWay
from ftcli.forward.compiler import Compiler
from ftcli.forward.head.chunks import Readout, each_score, weighted_sums
from ftcli.forward.head.logits import Head, chunked_head, reward_head, stock_head
from ftcli.forward.images import Images
from ftcli.forward.last_layer import LastLayer
from ftcli.forward.max_logits import MaxLogits
from ftcli.forward.mixers import Branches, Memory, Mixers
from ftcli.forward.prefix_cache import PrefixCache
from ftcli.forward.routing import Routing
from ftcli.forward.shared_rows import Repeats, SharedRows
from ftcli.forward.team import Team
from ftcli.forward.tower import Tower
from ftcli.forward.transfer import on_device
from ftcli.model.expert_lora import expert_adapters, use_low_rank_products
from ftcli.model.positions import dynamic_ropes, forget_length
from ftcli.model.structure import body_of, recompute_without_dropout

_PROBE_CALL_COST = 3  # so low that the self-check's short sequences have trunks
# The last layer skips unread tokens if at most this share is read. It is then not compiled, which has to be repaid.
_READ_AT_MOST = {False: 0.9, True: 0.5}  # by whether the others are compiled


class Scores(NamedTuple):
    """One entry per target, in the order of `Batch.targets`."""

    log_probs: Tensor  # fp32; from a reward model, rewards; or what a Readout gives in their place
    extra: Tensor  # see Readout
    weights: Tensor


Score = Callable[..., Any]  # calls a Scorer, through its engine


class Job(Protocol):
    """Other work that needs the model's weights, which a sharded engine gathers only for a forward pass."""

    def run(self, scorer: "Scorer") -> Any: ...


@dataclass(frozen=True)
class HiddenStatesOf:
    """The job of running the model without its head."""

    batch: Batch

    def run(self, scorer: "Scorer") -> Tensor:
        return scorer.hidden_states(scorer.inputs(self.batch))


@dataclass(frozen=True)
class LogitsOf:
    """The job of running a teacher on a batch. Its logits are made later, a chunk at a time, in the student's pass."""

    batch: Batch
    keep: bool  # see `chunked_head`

    def run(self, scorer: "Scorer") -> Head:
        inputs, targets = scorer.own_work(self.batch)
        return scorer.head(inputs, targets.distinct.source, self.keep)


@dataclass(frozen=True)
class WeightedSums:
    """The job of summing a batch's Scores, each times its weight. A loss that needs no more than that is cheaper."""

    batch: Batch
    readout: Readout = field(default_factory=Readout)

    def run(self, scorer: "Scorer") -> tuple[Tensor, Tensor]:
        inputs, targets = scorer.own_work(self.batch)
        head = scorer.head(inputs, targets.distinct.source)
        scores, extra = weighted_sums(head, self.readout, targets, scorer.compiler)
        return (scorer.team.summed(scores), scorer.team.summed(extra)) if scorer.team else (scores, extra)


def sequence_totals(scores: Scores, batch: Batch) -> Tensor:
    """The weighted sum for each sequence, in fp32.

    Each sequence's scores are laid out in a row of their own. A scatter would add in another order each time on a GPU.
    """
    owners = batch.targets.sequence
    values = scores.weights * scores.log_probs
    counts = np.bincount(owners, minlength=len(batch.sequences))
    width = int(counts.max())
    column = batch.targets.order - (np.cumsum(counts) - counts)[owners]
    places = on_device(owners * width + column, values.device)
    return values.new_zeros(len(counts) * width).index_copy(0, places, values).view(len(counts), width).sum(1)


@dataclass(frozen=True)
class Path:
    """How batches are laid out and read. The default is the model's own forward pass on one row at a time."""

    layout: Layout = "single"
    chunked_head: bool = False
    flex: bool = False  # for a tree
    cascade: bool = True  # for a tree: attention without masks, in the layers that allow it
    trunks: bool = True  # for a tree: a token mixer computes a long shared prefix once, and hands its state on
    decodes: bool = True  # for a tree: our own cache can sample from the model
    # These come last, and are no part of what the path is compared by.
    carries_prefixes: bool = field(default=False, compare=False)  # for a tree: it can go on from a PrefixCache
    compiled: bool = field(default=False, compare=False)  # its layers, and the head's softmax
    compiles_steps: bool = field(default=False, compare=False)  # of decoding: their layers are compiled too
    replays_steps: bool = field(default=False, compare=False)  # of decoding, as CUDA graphs
    is_proven: bool = field(default=False, compare=False)  # until it is, a kernel that fails is not replaced


class Scorer(nn.Module):
    """A language model as a function from a Batch to its targets' log-probabilities. Engines wrap this module."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        dropout: bool = True,
        warn: Callable[[str], None] = lambda text: None,
        processor: ImageProcessor | None = None,
    ) -> None:
        """With a `processor`, its batches may have images."""
        super().__init__()
        self.model = model
        self.device = device
        self.compute_dtype = dtype
        self.config = model.config.get_text_config(decoder=True)
        self.path = Path()
        self._stock_attention = self._attention_names(model.config)
        self._ropes = dynamic_ropes(model)
        self.scalar = model.get_output_embeddings() is None and hasattr(model, "score")
        self.dropout = dropout
        self.max_logits = MaxLogits()
        self.kinds: set[attention.Kind] = set()
        self.warn = warn
        self.shared_rows = SharedRows()
        self.mixers = Mixers(model, self.config, self.shared_rows)
        self.routing = Routing(model, device)
        self.images = Images(model, Tower(model, processor, device), device) if processor else None
        self.compiler = Compiler()
        self.last_layer = LastLayer(model)
        use_low_rank_products(model)
        self.state_bytes = 0  # what the token mixers remember of one sample; the self-check measures it
        self.team: Team | None = None  # the ranks that it shares each batch with; see team_check.py
        self.tiled_mlps: list[nn.Module] = []  # see long_sequences.py
        self._is_set_for: Layout = "single"
        self._recomputed = [] if dropout else recompute_without_dropout(model)

    def train(self, mode: bool = True) -> "Scorer":
        """Without dropout, the model trains in evaluation mode: models apply it in too many ways to find them all."""
        super().train(mode and self.dropout)
        for layer in self._recomputed:
            layer.training = mode
        if self.images:
            self.images.tower.keep_frozen_in_evaluation_mode()
        return self

    @staticmethod
    def _attention_names(config: Any) -> dict[str, str]:
        parts = {"": config} | {name: getattr(config, name, None) for name in config.sub_configs}
        names = {name: getattr(part, "_attn_implementation", None) for name, part in parts.items()}
        return {name: implementation or "eager" for name, implementation in names.items()}

    def use(self, path: Path) -> None:
        """Switches to this layout, attention and head."""
        self._set_for(path.layout)
        self.last_layer.read_all()
        self.path = path
        self.compiler.is_on = path.compiled
        # A rank that ran a layer again would repeat its exchanges with the team.
        self.compiler.on_failure = self._give_up_compiling if path.is_proven and not self.team else None

    def _set_for(self, layout: Layout) -> None:
        """Gives the model the attention function and the hooks that batches of this layout need."""
        if layout == self._is_set_for:
            return
        is_tree = layout == "tree"
        if is_tree != (self._is_set_for == "tree"):
            ours = {
                name: stock if "vision" in name else attention.NAME for name, stock in self._stock_attention.items()
            }
            self.model.set_attn_implementation(ours if is_tree else self._stock_attention)
            self.mixers.switch(is_tree)
        self.shared_rows.attach(self.mixers.modules if is_tree else [body_of(self.model)] * (layout == "shared"))
        self._is_set_for = layout

    def forward(self, work: Batch | Job, readout: Readout | None = None) -> Any:
        """A batch's Scores, or a job's result."""
        with self.autocast():
            if not isinstance(work, Batch):
                return work.run(self)
            inputs, targets = self.own_work(work)
            if self.scalar:
                log_probs, extra = reward_head(self.model.score, self.hidden_states(inputs, targets.source), targets)
            else:
                head = self.head(inputs, targets.distinct.source)
                log_probs, extra = each_score(head, readout or Readout(), targets, self.compiler)
        if self.team:
            log_probs, extra = self.team.joined(log_probs, work), self.team.joined(extra, work)
        return Scores(log_probs, extra, self._tensor(work.targets.weights))

    def own_work(self, batch: Batch) -> tuple[dict[str, Any], Targets]:
        """The batch's `inputs` and targets; in a team, this rank's part of them."""
        inputs = self.inputs(batch)
        if not self.team:
            return inputs, batch.targets
        inputs["ftcli_tree"].team = self.team
        for name, padding in (("input_ids", 0), ("position_ids", 0), ("attention_mask", 1)):
            inputs[name] = self.team.own_tokens(inputs[name], padding)
        return inputs, self.team.own_targets(batch)

    def inputs(self, batch: Batch, memory: Memory | None = None) -> dict[str, Any]:
        """Readies the model for the batch, and returns its keyword arguments, on the device.

        `memory` is to get the token mixers' state at the end of each sequence.
        """
        prefix = self._prefix_cache(batch.after) if batch.after else None
        self.routing.add_prefix(prefix.expert_counts if prefix else None, len(batch.sequences))
        self.last_layer.read_all()
        self._set_for("tree" if batch.ends is not None else "padded" if batch.prefixes is None else "shared")
        self.shared_rows.repeats = None  # while the tower runs
        of_images, reach = self.images.inputs(batch) if self.images else ({}, None)
        self.shared_rows.repeats = None if batch.prefixes is None else Repeats.among(batch.prefixes, self.device)
        inputs: dict[str, Any] = {
            "input_ids": self._tensor(batch.input_ids),
            "attention_mask": self._tensor(batch.mask),
        }
        if batch.positions is not None and batch.ends is not None:
            inputs["position_ids"] = self._tensor(batch.positions[None])
            inputs["ftcli_tree"] = attention.Tree(
                batch.positions,
                batch.ends,
                flex=self.path.flex,
                cascade=self.path.cascade,
                prefix=prefix,
                max_logits=self.max_logits,
                kinds=self.kinds,
                on_flex_failure=self._give_up_flex if self.path.is_proven else None,
                two_way=TwoWay(reach, self.images.two_way_layers) if self.images and reach is not None else None,
            )
        if batch.ends is not None and self.mixers.modules:
            self.mixers.branches = self._branches(batch, is_for_sampling=memory is not None)
            self.mixers.memory = memory
        if self.routing.wants_logits:
            inputs["output_router_logits"] = True
        self.forget_lengths()
        return inputs | of_images

    def _prefix_cache(self, prefix: SharedPrefix) -> PrefixCache:
        """The first micro-batch that goes on from a prefix has it computed."""
        if self not in prefix.computed:
            cache = PrefixCache(prefix.ids)
            batch = unscored_tree([prefix.ids])
            with self.routing.watching(batch) as routes:
                inputs = self.inputs(batch)
                inputs["ftcli_tree"].kept_in = cache
                self.hidden_states(inputs)
            cache.expert_counts = routes.counts()
            prefix.computed[self] = cache
        found: PrefixCache = prefix.computed[self]
        return found

    def finish_prefix(self, prefix: SharedPrefix) -> None:
        """After the last micro-batch that goes on from it: its one backward pass, if theirs have run."""
        self.last_layer.read_all()
        if self in prefix.computed:
            prefix.computed[self].backward()
        prefix.computed.clear()

    def _branches(self, batch: Batch, is_for_sampling: bool) -> Branches:
        assert batch.ends is not None and batch.lasts is not None
        paths = [path_to(last, batch.ends) for last in (batch.lasts if is_for_sampling else leaves(batch.ends))]
        cost = CALL_COST[self.device.type] if self.path.is_proven else _PROBE_CALL_COST
        return Branches(plan_calls(paths, cost, self.path.trunks, padding=not is_for_sampling), self.device)

    def _give_up_flex(self, error: Exception) -> None:
        self.path = replace(self.path, flex=False)
        self.warn(f"FlexAttention failed ({first_line(error)[:120]}). Going on with attention by subtree")

    def _give_up_compiling(self, error: Exception) -> None:
        self.path = replace(self.path, compiled=False, compiles_steps=False)
        self.warn(f"Compiling failed ({first_line(error)[:120]}). Going on without it")

    def cached_token_bytes(self) -> int:
        """What a token's keys and values take in all layers, going by the widest that a tree has been through."""
        widths = (sum(heads * width for heads, width in kind.shapes[1:]) for kind in self.kinds)
        return int(
            max(widths, default=self.config.hidden_size) * self.compute_dtype.itemsize * self.config.num_hidden_layers
        )

    def forget_lengths(self) -> None:
        """Resets dynamic RoPE, so that a long batch does not change the next one."""
        for rope in self._ropes:
            forget_length(rope)

    def head(self, inputs: dict[str, Any], rows: Indices, keep: bool = False) -> Head:
        """Runs the model, for the logits at `rows` of its flattened input. Only within `forward`."""
        if not self.path.chunked_head:
            return stock_head(self.model(**inputs, use_cache=False).logits.flatten(0, 1)[self._tensor(rows)])
        hidden = self.hidden_states(inputs, rows)
        return chunked_head(self.model.get_output_embeddings(), self.config, hidden[self._tensor(rows)], keep)

    def hidden_states(self, inputs: dict[str, Any], read: Indices | None = None) -> Tensor:
        """What the head is given, [tokens, width]. If `read` is given, only those rows are of any use."""
        if read is not None and "ftcli_tree" in inputs:
            self.last_layer.read_only(read, inputs["input_ids"], _READ_AT_MOST[self.compiler.is_on])
        hidden: Tensor = body_of(self.model)(**inputs, use_cache=False)[0]
        return hidden.flatten(0, 1)

    @property
    def whole_modules(self) -> list[nn.Module]:
        """Those whose parts are called a varying number of times, or not at all, so must be gathered together."""
        return [*self.mixers.modules, *expert_adapters(self.model), *self.tiled_mlps]

    def autocast(self) -> torch.autocast:
        """The context in which the model computes."""
        half = self.compute_dtype != torch.float32
        return torch.autocast(self.device.type, self.compute_dtype if half else None, enabled=half)

    def _tensor(self, array: Any) -> Tensor:
        return on_device(array, self.device)
