"""The first part of the self-check of a model that is given images.

One row with two images goes through the stock processor and forward pass. That shows what the model is told of its
tokens, and in which layers an image's tokens see one another. Our own way with that row must then agree with it. So it
can stand in for the stock one in the rest of the check, which encodes no image again.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example, TokenSequence
from ftcli.data.images.ids import id_of
from ftcli.data.packing import padded_batch
from ftcli.errors import InputError, first_line, is_out_of_memory
from ftcli.forward.scorer import Path, Scorer
from ftcli.forward.tower import text_inputs
from ftcli.model.structure import text_blocks

_SIZES = ((64, 224), (256, 64))  # narrow, so that a processor makes few tiles of them
_TEXT = "Look:{0}and then{0}The ferry left at nine, so Ada walked north."
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 0.1}  # in the mean log-probability


@torch.no_grad()
def check_images(scorer: Scorer, tokens: Tokens) -> list[list[int]]:
    """Raises unless the model can be given images. Returns the tokens of two, for the rest of the self-check."""
    from ftcli.data.images.pixels import made_up_file

    images = scorer.images
    assert images is not None
    processor = images.tower.processor
    image_ids = [id_of(made_up_file(*size)) for size in _SIZES]
    text = _TEXT.format(processor.stock.image_token)
    ours = np.array(processor.encode_pair(tokens, text, "", image_ids)[0], np.int32)
    pixels = [list(map(processor.pixels, image_ids))]
    theirs = processor.stock(text=[text], images=pixels, add_special_tokens=False, return_tensors="pt")
    images.type_inputs = [name for name in text_inputs(theirs) if name.endswith("token_type_ids")]
    if np.where(ours < 0, processor.placeholder_id, ours).tolist() != theirs["input_ids"][0].tolist():
        raise _unsupported(scorer, "its processor does more to the text than expand the images")
    scorer.eval().use(Path())
    after_images = np.arange(len(ours)) > np.flatnonzero(ours < 0)[-1]
    stock = scorer(_StockPass(theirs, first_placeholder=int(np.argmax(ours < 0))))
    images.two_way_layers = stock.two_way_layers
    try:
        found = scorer(padded_batch([Example("probe", (TokenSequence(ours, after_images.astype(np.float32)),))]))
    except Exception as error:  # a model that we do not know may fail in any way
        if is_out_of_memory(error):
            raise
        raise _unsupported(scorer, f"it fails ({first_line(error)[:80]})") from error
    distance = float((found.log_probs.cpu() - stock.log_probs[after_images[1:]]).abs().mean())
    if not distance <= _TOLERANCE[scorer.compute_dtype]:
        raise _unsupported(scorer, f"its scores then differ by {distance:.1e}")
    return [list(processor.with_ids(tokens, tokens.encode(processor.expansion(one)), [one])) for one in image_ids]


def _unsupported(scorer: Scorer, why: str) -> InputError:
    cause = f"{type(scorer.model).__name__} cannot be given images that are encoded apart from its text: {why}."
    return InputError(f"{cause}\n  Choose a model of another family.")


class _StockResult(NamedTuple):
    log_probs: Tensor  # of every token but the first, on the CPU
    two_way_layers: set[nn.Module]


@dataclass(frozen=True)
class _StockPass:
    """The Scorer's job of giving the model what its processor made."""

    inputs: Any
    first_placeholder: int

    def run(self, scorer: Scorer) -> _StockResult:
        two_way: set[nn.Module] = set()
        first = self.first_placeholder

        def read_mask(block: nn.Module, _: object, named: dict[str, Any]) -> None:
            mask = named.get("attention_mask")
            if isinstance(mask, Tensor) and mask.ndim == 4:
                entry = mask[0, 0, first, first + 1]
                two_way.update(block.modules() if (entry if mask.dtype == torch.bool else entry == 0) else ())

        with ExitStack() as hooks:
            for block in text_blocks(scorer.model):
                hooks.enter_context(block.register_forward_pre_hook(read_mask, with_kwargs=True))
            inputs = {name: value.to(scorer.device) for name, value in self.inputs.items()}
            logits = scorer.model(**inputs, use_cache=False).logits[0, :-1]
        log_probs = -torch.nn.functional.cross_entropy(logits.float(), inputs["input_ids"][0, 1:], reduction="none")
        return _StockResult(log_probs.cpu(), two_way)
