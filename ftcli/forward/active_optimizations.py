"""The optimizations that are switched on for one model, and the state that they keep between passes."""

from collections.abc import Callable, Iterable
from typing import Any

from ftcli.errors import first_line
from ftcli.forward.attention import dispatch
from ftcli.forward.attention.plan import AttentionKind
from ftcli.forward.compile import Compiler
from ftcli.forward.head.logits import CrossEntropyKernel
from ftcli.forward.replay import Replay
from ftcli.forward.token_dedup import LastLayer, TokenDedup
from ftcli.model.structure import body_of


class ActiveOptimizations:
    """A set of names from the table of optimizations. While it is empty, the model computes as transformers does."""

    def __init__(self, model: Any, warn: Callable[[str], None], may_repeat_layers: bool) -> None:
        """Starts with none on. With `may_repeat_layers`, a rank runs a layer again by itself if compiling it fails."""
        self.names: frozenset[str] = frozenset()
        self.is_verified = False  # until it is, a kernel that fails is not replaced
        self.attention_kinds: set[AttentionKind] = set()  # of the layers that a tree has been through
        self.compiler = Compiler()
        self.last_layer = LastLayer(model)
        self.token_dedup = TokenDedup()
        self.is_fp8_on = False  # in the current pass
        self.cross_entropy: CrossEntropyKernel | None = None  # Liger's, once that is installed
        self.replay = Replay(body_of(model))
        self._failed: set[str] = set()
        self._model = model
        self._warn = warn
        self._may_repeat_layers = may_repeat_layers
        self._stock_attention = _attention_implementations(model.config)
        self._has_tree_attention = False

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def use(self, names: Iterable[str], is_verified: bool = False) -> None:
        """Switches these optimizations on, and all others off. Any that has failed since it was verified stays off."""
        self.names = frozenset(names) - self._failed
        self.is_verified = is_verified
        self.compiler.on_failure = self.give_up_compiling if is_verified and self._may_repeat_layers else None
        self.replay.on_failure = self._give_up_graphs if is_verified else None
        self.replay.release()  # its graphs have the earlier optimizations in them
        self.token_dedup.attach([body_of(self._model)] if "token_dedup" in self else [])

    def set_attention(self, is_tree: bool) -> None:
        """Gives the language model tree attention, or its stock attention. A vision tower always keeps the stock."""
        if is_tree == self._has_tree_attention:
            return
        implementations = {
            part: dispatch.NAME if is_tree and "vision" not in part else stock
            for part, stock in self._stock_attention.items()
        }
        self._model.set_attn_implementation(implementations)
        self._has_tree_attention = is_tree

    def give_up_kernel(self, kernel: str, error: Exception) -> None:
        """Switches an attention kernel off for the rest of the run, with a warning."""
        self._give_up({kernel}, f"Attention by {kernel}", error)

    def give_up_compiling(self, error: Exception) -> None:
        """Switches compiling off for the rest of the run, with a warning."""
        self._give_up({"compile", "compiled_decoding"}, "Compiling", error)

    def _give_up_graphs(self, error: Exception) -> None:
        self._give_up({"training_graphs"}, "Recording a CUDA graph", error)

    def give_up_graphs_for_memory(self) -> bool:
        """Switches the training pass's graphs off, since no other work can use their memory. Says if they were on."""
        were_on = "training_graphs" in self
        self.replay.release()
        self._failed |= {"training_graphs"}
        self.names -= self._failed
        return were_on

    def _give_up(self, names: set[str], what: str, error: Exception) -> None:
        self._failed |= names
        self.names -= names
        self._warn(f"{what} failed ({first_line(error)[:120]}). Going on without it")


def _attention_implementations(config: Any) -> dict[str, str]:
    """Returns the attention implementation of the model and of each sub-config, by the sub-config's name."""
    parts = {"": config} | {name: getattr(config, name, None) for name in config.sub_configs}
    return {name: getattr(part, "_attn_implementation", None) or "eager" for name, part in parts.items()}
