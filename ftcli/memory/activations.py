"""Estimates a micro-batch's activations: what autograd keeps in each decoder layer, and the head's chunk."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ftcli.forward.head.chunks import CHUNK_LOGITS, CHUNK_ROWS_AT_LEAST
from ftcli.memory.parameter_count import ParameterCount
from ftcli.memory.workload import Load
from ftcli.model.structure import expert_count, experts_per_token, setting


class Savings(NamedTuple):
    """Says in which ways a training pass saves memory."""

    recompute: bool
    tile: int | None  # the tokens that an MLP takes at a time
    offload: bool  # the recomputed layers' inputs
    sequence_parallel: int  # the ranks that share its tokens


@dataclass(frozen=True)
class Activations:
    """Models the memory that one model needs for a training pass, or for a key-value cache."""

    model: ParameterCount
    size: int  # the bytes of an element, in the type that the model computes in
    on_cpu: bool

    def _setting(self, *names: str, default: int = 0) -> int:
        return setting(self.model.config, *names, default=default)

    @property
    def layers(self) -> int:
        return self._setting("num_hidden_layers", "num_layers", default=1)

    @property
    def hidden(self) -> int:
        return self._setting("hidden_size", "d_model")

    @property
    def heads(self) -> int:
        return self._setting("num_attention_heads", default=1)

    @property
    def head_width(self) -> int:
        return self._setting("head_dim", default=self.hidden // self.heads)

    @property
    def key_width(self) -> int:
        return self._setting("num_key_value_heads", default=self.heads) * self.head_width

    @property
    def attention_layers(self) -> int:
        kinds = getattr(self.model.config, "layer_types", None) or ()
        return self.layers - sum(kind in ("linear_attention", "conv", "mlp", "moe") for kind in kinds)

    def _mixer(self, load: Load) -> int:
        """Returns the bytes that one token mixer keeps. Without a kernel, it pads each row to whole chunks."""
        mixers = self.model.mixers
        if mixers.has_kernels and not self.on_cpu:
            return sum(rows * length for rows, length in load.mixer_calls) * 4 * mixers.width * self.size
        places = sum(rows * math.ceil(length / mixers.chunk) * mixers.chunk for rows, length in load.mixer_calls)
        return places * mixers.reference_bytes

    def _mlp(self) -> int:
        """Returns the elements that one MLP keeps for a token."""
        config = self.model.config
        inner = self._setting("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", default=4 * self.hidden)
        if expert_count(config):
            expert = self._setting("moe_intermediate_size", default=inner)
            shared = self._setting(
                "shared_expert_intermediate_size", default=self._setting("n_shared_experts") * expert
            )
            return experts_per_token(config) * (4 * expert + 2 * self.hidden) + 4 * shared
        if any(getattr(config, name, "") == "gelu_new" for name in ("hidden_act", "activation_function")):
            return 5 * inner  # GPT-2's GELU is written out as several operations
        if not self.model.gated:
            return 2 * inner
        if self.model.fused_mlp:
            return 3 * inner
        return 4 * inner  # both projections, the activation and the product

    def _dropout(self) -> int:
        """Returns the elements that LoRA's dropout adds for a token in one layer.

        Each adapter keeps a mask and its dropped input, in place of the input that adapters would share.
        """
        widths = self.model.dropout_widths // self.layers
        shared = min(widths // 2, 2 * self.hidden + self._setting("intermediate_size", default=4 * self.hidden))
        masks = widths if self.on_cpu else widths // self.size  # a GPU's mask takes a byte, and a CPU's an element
        return widths + masks - shared

    def _attention(self, load: Load, capped: bool) -> int:
        """Returns the elements that one attention layer keeps. `capped` says that its logits are soft-capped.

        A cascade keeps each query, key and value once. Masked blocks keep copies, and their results.
        """
        query_width = self.heads * self.head_width
        keys = query_width
        if self.on_cpu and not capped:
            keys = self.key_width
        window = self._setting("sliding_window", "attention_chunk_size", default=load.depth)
        has_dropout = any(getattr(self.model.config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
        if capped or has_dropout or load.depth > window or self._setting("v_head_dim"):
            return 2 * (load.queries * query_width + load.keys * keys)
        return load.tokens * (query_width + 2 * keys)

    def layer(self, load: Load) -> int:
        """Returns the bytes that autograd keeps in one decoder layer, for a micro-batch."""
        model = self.model
        adapted = model.frozen > model.trained
        if not model.fused_norms:  # stock norms work in fp32
            norm_size = 4 if adapted else 8
        elif adapted:
            norm_size = self.size
        else:
            norm_size = 4
        norms = model.norm_widths // self.layers * norm_size

        # Under autocast, each projection with an fp32 input keeps a cast of it.
        casts = self.size == 2 and (not adapted or model.dora_widths)
        inputs = self.hidden * (5 if casts else 2) + self.heads * self.head_width + model.dora_widths * 2 // self.layers
        capped = bool(getattr(model.config, "attn_logit_softcapping", None))
        attention = self._attention(load, capped) * self.attention_layers // self.layers
        elements = load.tokens * (inputs + self._mlp() + self._dropout()) + attention

        kept = load.tokens * norms + self.size * elements
        if capped:  # no fused kernel caps the logits, so they are kept too
            kept += 8 * self.heads * load.pairs
        return kept

    def training(self, load: Load, savings: Savings, logit_copies: int) -> int:
        """Returns the peak bytes of activations in a micro-batch's forward and backward passes."""
        tokens = load.tokens // savings.sequence_parallel
        layer = self.layer(load) // savings.sequence_parallel
        if savings.tile:
            layer -= max(0, tokens - savings.tile) * self._mlp() * self.size
        vocabulary = self._setting("vocab_size")
        kept = self.layers * layer + self.model.mixers.number * self._mixer(load)
        layer += self._mixer(load)
        if savings.recompute:
            inputs_on_device = 2 if savings.offload else self.layers
            kept = layer + self.layer_inputs(tokens) * inputs_on_device // self.layers
        rows = min(load.scored, max(CHUNK_ROWS_AT_LEAST, CHUNK_LOGITS // vocabulary))
        # The head's gradient comes in two parts to be summed. A layer's backward pass adds about a layer's worth.
        head = 4 * (logit_copies * rows * vocabulary + 2 * self.model.head)
        return kept + max(layer, head)

    def layer_inputs(self, tokens: int) -> int:
        """Returns the bytes that checkpointing keeps of so many tokens: each layer's input."""
        return self.layers * tokens * self.hidden * 4

    def cache(self, tokens: int) -> int:
        """Returns the bytes of the keys and values of so many tokens."""
        return 2 * tokens * self.layers * self.key_width * self.size
