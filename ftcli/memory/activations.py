"""The bytes that a micro-batch takes: what autograd keeps in each decoder layer, and the head's chunk."""

from dataclasses import dataclass
from typing import NamedTuple

from ftcli.forward.head.chunks import CHUNK_LOGITS, CHUNK_ROWS_AT_LEAST
from ftcli.memory.parameter_count import ParameterCount
from ftcli.memory.workload import Load
from ftcli.model.structure import expert_count, experts_per_token, setting


class Savings(NamedTuple):
    """The ways in which a pass keeps less."""

    recompute: bool
    tile: int | None  # the tokens that an MLP takes at a time
    offload: bool  # the recomputed layers' inputs
    team: int  # the ranks that share its tokens


@dataclass(frozen=True)
class Activations:
    """Models the memory that one model needs for a training pass, or for a key-value cache."""

    model: ParameterCount
    size: int  # of an element, in the type that the model computes in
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
        """One token mixer. Without a kernel it pads each row to whole chunks, and keeps far more."""
        mixers = self.model.mixers
        if mixers.has_kernels and not self.on_cpu:
            return sum(rows * length for rows, length in load.mixer_calls) * 4 * mixers.width * self.size
        places = sum(rows * -(-length // mixers.chunk) * mixers.chunk for rows, length in load.mixer_calls)
        return places * mixers.reference_bytes

    def _mlp(self) -> int:
        """Elements for a token. A gate keeps two products and its activation, as does GPT-2's written-out GELU."""
        inner = self._setting("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", default=4 * self.hidden)
        named = [str(getattr(self.model.config, name, "")) for name in ("hidden_act", "activation_function")]
        if not expert_count(self.model.config):
            return inner * (5 if "gelu_new" in named else 4 - self.model.fused_mlp if self.model.gated else 2)
        each = self._setting("moe_intermediate_size", default=inner)
        shared = self._setting("shared_expert_intermediate_size", default=self._setting("n_shared_experts") * each)
        return experts_per_token(self.model.config) * (4 * each + 2 * self.hidden) + 4 * shared

    def _dropout(self) -> int:
        """Elements for a token. Each adapter keeps a mask and its own dropped input, in place of the shared one.

        A GPU's mask takes a byte, and a CPU's an element.
        """
        widths = self.model.dropout_widths // self.layers
        shared = min(widths // 2, 2 * self.hidden + self._setting("intermediate_size", default=4 * self.hidden))
        return widths + (widths if self.on_cpu else widths // self.size) - shared

    def _attention(self, load: Load, capped: bool) -> int:
        """Elements. A cascade keeps each query, key and value once; masked blocks keep copies, and their results."""
        query_width = self.heads * self.head_width
        keys = self.key_width if self.on_cpu and not capped else query_width
        window = self._setting("sliding_window", "attention_chunk_size", default=load.depth)
        has_dropout = any(getattr(self.model.config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
        if capped or has_dropout or load.depth > window or self._setting("v_head_dim"):
            return 2 * (load.queries * query_width + load.keys * keys)
        return load.tokens * (query_width + 2 * keys)

    def layer(self, load: Load) -> int:
        model = self.model
        hidden = self.hidden
        query_width = self.heads * self.head_width
        capped = bool(getattr(model.config, "attn_logit_softcapping", None))
        # Stock norms work in fp32. Under autocast, each projection with an fp32 input keeps a cast of it.
        adapted = model.frozen > model.trained
        norm_size = (self.size if adapted else 4) if model.fused_norms else 4 if adapted else 8
        norms = model.norm_widths // self.layers * norm_size
        casts = self.size == 2 and (not adapted or model.dora_widths)
        inputs = hidden * (5 if casts else 2) + query_width + model.dora_widths * 2 // self.layers
        attention = self._attention(load, capped) * self.attention_layers // self.layers
        elements = load.tokens * (inputs + self._mlp()) + attention
        elements += load.tokens * self._dropout()
        return load.tokens * norms + self.size * elements + capped * 8 * self.heads * load.pairs  # no fused kernel caps

    def training(self, load: Load, savings: Savings, logit_copies: int) -> int:
        """The backward pass adds about a layer's worth, and the head's gradient comes in two parts to be summed."""
        tokens = load.tokens // savings.team
        layer = self.layer(load) // savings.team
        if savings.tile:
            layer -= max(0, tokens - savings.tile) * self._mlp() * self.size
        vocabulary = self._setting("vocab_size")
        kept = self.layers * layer + self.model.mixers.number * self._mixer(load)
        layer += self._mixer(load)
        if savings.recompute:
            kept = layer + self.layer_inputs(tokens) * (2 if savings.offload else self.layers) // self.layers
        rows = min(load.scored, max(CHUNK_ROWS_AT_LEAST, CHUNK_LOGITS // vocabulary))
        return kept + max(layer, 4 * (logit_copies * rows * vocabulary + 2 * self.model.head))

    def layer_inputs(self, tokens: int) -> int:
        """Returns the bytes that checkpointing keeps of so many tokens: each layer's input."""
        return self.layers * tokens * self.hidden * 4

    def cache(self, tokens: int) -> int:
        return 2 * tokens * self.layers * self.key_width * self.size
