"""A model's logits on fixed tokens, by which an export is compared with the run and with its base."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ftcli.commands.export.probes import Probe
from ftcli.commands.saved_run import Model
from ftcli.model.positions import context_length
from ftcli.model.scratch import Scratch

# Rounding moves each token's logits at random, so it takes a few hundred tokens to see how much tuning is left.
_TEXT = """The harbour office opens at seven. By then the night ferry has tied up, and its crew are hosing salt
from the deck. Could you tell me when the next boat leaves for the islands? Certainly: at 9:40, if the fog lifts.
I am sorry, but your card was declined, so please try another way to pay. Thanks, that worked!

A baker sells 48 rolls before noon and half as many after. At $0.75 each, she takes (48 + 24) * 0.75 = $54.

def median(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]

{"city": "Lisbon", "rain": false, "degrees": 21}

Leaves turn yellow in autumn as the tree takes back their chlorophyll. Il pleut depuis mardi, mais demain sera beau.
No, that is wrong: Canberra, and not Sydney, is the capital of Australia. Here is a short summary of both drafts."""

_AFTER_IMAGE = 16  # tokens


class Logits(NamedTuple):
    """Each is (tokens, vocabulary). A reward model has one value for each token."""

    text: Tensor
    answers: Tensor | None  # before each token of the probes' answers


@dataclass(frozen=True)
class LogitReader:
    """Gives every model the same tokens."""

    text: Tensor  # (1, tokens)
    probes: Sequence[Probe]
    scratch: Scratch
    with_image: Any = None  # the processor's output for an image and a few words, if the run had images

    @classmethod
    def of(cls, model: Model, probes: Sequence[Probe], scratch: Scratch) -> "LogitReader":
        """The text is plain prose, then a conversation in the run's format, then the tokens whose rows may be new."""
        tokens = model.merger.tokens
        text = [*tokens.leading_ids, *tokens.encode(_TEXT), *tokens.encode(model.merger.renderer.sample)[-64:]]
        known = [token for token in text if token < model.base.text_config.vocab_size]
        ids = [*known, *model.base.new_token_ids, model.stop_ids[0]]
        return cls(
            torch.tensor([ids[-(context_length(model.base.text_config) or 0) :]]), probes, scratch, _with_image(model)
        )

    def read(self, model: Any) -> Logits:
        return Logits(self.on_text(model), self._on_answers(model) if self.probes else None)

    @torch.no_grad()
    def on_text(self, model: Any) -> Tensor:
        if model.get_output_embeddings() is None:  # a reward at every position, whatever counts as padding
            return self.scratch.copy(model.score(model.eval().base_model(input_ids=self.text)[0])[0])
        logits = model.eval()(input_ids=self.text, use_cache=False).logits[0]
        if self.with_image:
            last = model(**self.with_image, use_cache=False, logits_to_keep=_AFTER_IMAGE).logits[0]
            logits = torch.cat([logits, last])
        return self.scratch.copy(logits)

    @torch.no_grad()
    def _on_answers(self, model: Any) -> Tensor:
        """In one pass. Padding comes last, where it changes nothing, and the head gets only the places that count."""
        ids = pad_sequence([torch.tensor(probe.prompt + probe.answer) for probe in self.probes], batch_first=True)
        counts = torch.zeros_like(ids, dtype=torch.bool)
        for row, probe in enumerate(self.probes):
            counts[row, len(probe.prompt) - 1 :][: len(probe.answer)] = True
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][counts][None]):
            return self.scratch.copy(model.eval()(input_ids=ids, use_cache=False).logits[0])


def _with_image(model: Model) -> Any:
    if not (model.stored.has_images and (processor := model.merger.images)):
        return None
    from ftcli.data.images.pixels import made_up

    text = processor.stock.image_token + _TEXT.partition("\n")[0]
    return processor.stock(text=[text], images=[[made_up(64, 224)]], return_tensors="pt")


def share_kept(before: Tensor, trained: Tensor, exported: Tensor) -> float:
    """The export's change in log-probabilities from the base, projected on the run's own. Rewards count as they are."""
    kept = whole = 0.0
    for logits in zip(before, trained, exported, strict=True):  # a token at a time, since fp64 is large
        start, *ends = (one.double().log_softmax(-1) if len(one) > 1 else one.double() for one in logits)
        tuning, in_export = (end - start for end in ends)
        kept += float(in_export @ tuning)
        whole += float(tuning @ tuning)
    return kept / whole if whole else 1.0


def share_of_the_way(before: Tensor, trained: Tensor, served: Sequence[dict[int, float]]) -> float:
    """1 - KL(trained || served) / KL(trained || before), and at least 0.

    Quantising adds noise in every direction, which a projection would not see. A server gives only its likeliest
    tokens' log-probabilities, so in both divergences all the other tokens count as one.
    """
    left = whole = 0.0
    for start, end, likeliest in zip(before, trained, served, strict=True):
        ids = list(likeliest)
        theirs = torch.tensor(list(likeliest.values()), dtype=torch.float64).exp()
        ours = end.double().softmax(-1)[ids]
        left += _divergence(ours, theirs)
        whole += _divergence(ours, start.double().softmax(-1)[ids])
    return max(0.0, 1 - left / whole) if whole > 0 else 1.0


def _divergence(p: Tensor, q: Tensor) -> float:
    """Of the probabilities of some tokens. A server's add up only as fp32 does, which sets a floor for the rest."""
    p, q = (torch.cat([one.clamp(min=1e-30), (1 - one.sum()).clamp(min=1e-6)[None]]) for one in (p, q))
    return float((p * (p / q).log()).sum())
