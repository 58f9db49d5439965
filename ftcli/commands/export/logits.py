"""Reads a model's logits on fixed tokens, and measures from them how much of the tuning an export keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ftcli.commands.export.probes import Probe
from ftcli.commands.model_source import Model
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
    """These are a model's logits, each of shape (tokens, vocabulary). A reward model has one value a token."""

    text: Tensor
    answers: Tensor | None  # before each token of the probes' answers


@dataclass(frozen=True)
class LogitReader:
    """This reads the logits of several models on the same tokens, so that they can be compared."""

    text: Tensor  # (1, tokens)
    probes: Sequence[Probe]
    scratch: Scratch
    with_image: Any = None  # the processor's output for an image and a few words, if the run had images

    @classmethod
    def of(cls, model: Model, probes: Sequence[Probe], scratch: Scratch) -> "LogitReader":
        """Returns a reader for this run.

        Its text is plain prose, then a conversation in the run's format, then the tokens whose rows may be new.
        """
        tokens = model.merger.tokens
        config = model.base.text_config
        text = [*tokens.leading_ids, *tokens.encode(_TEXT), *tokens.encode(model.merger.renderer.sample)[-64:]]
        known = [token for token in text if token < config.vocab_size]
        ids = [*known, *model.base.new_token_ids, model.stop_ids[0]]
        limit = context_length(config) or len(ids)
        return cls(torch.tensor([ids[-limit:]]), probes, scratch, _with_image(model))

    def read(self, model: Any) -> Logits:
        """Returns a loaded model's logits on the text, and on the probes' answers if there are probes."""
        text = self.on_text(model)
        answers = self._on_answers(model) if self.probes else None
        return Logits(text, answers)

    @torch.no_grad()
    def on_text(self, model: Any) -> Tensor:
        """Returns a loaded model's logits on the fixed text, followed by those after any made-up image."""
        if model.get_output_embeddings() is None:  # a reward at every position, whatever counts as padding
            return self.scratch.copy(model.score(model.eval().base_model(input_ids=self.text)[0])[0])
        logits = model.eval()(input_ids=self.text, use_cache=False).logits[0]
        if self.with_image:
            last = model(**self.with_image, use_cache=False, logits_to_keep=_AFTER_IMAGE).logits[0]
            logits = torch.cat([logits, last])
        return self.scratch.copy(logits)

    @torch.no_grad()
    def _on_answers(self, model: Any) -> Tensor:
        """Returns the logits before each token of the probes' answers, from a single pass.

        Padding comes last, where it changes nothing, and the head gets only the positions that are needed.
        """
        ids = pad_sequence([torch.tensor(probe.prompt + probe.answer) for probe in self.probes], batch_first=True)
        is_needed = torch.zeros_like(ids, dtype=torch.bool)
        for row, probe in enumerate(self.probes):
            is_needed[row, len(probe.prompt) - 1 :][: len(probe.answer)] = True
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][is_needed][None]):
            return self.scratch.copy(model.eval()(input_ids=ids, use_cache=False).logits[0])


def _with_image(model: Model) -> Any:
    """Returns the processor's output for a made-up image and a few words, or None if the run had no images."""
    processor = model.merger.images
    if not (model.stored.has_images and processor):
        return None
    from ftcli.data.images.pixels import made_up

    text = processor.stock.image_token + _TEXT.partition("\n")[0]
    return processor.stock(text=[text], images=[[made_up(64, 224)]], return_tensors="pt")


def share_kept(before: Tensor, trained: Tensor, exported: Tensor) -> float:
    """Returns the share of the tuning that an export keeps, from the logits of the base, the run and the export.

    It is the export's change in log-probabilities from the base, projected on the run's change.
    """
    kept = whole = 0.0
    for logits in zip(before, trained, exported, strict=True):  # a token at a time, since fp64 is large
        of_base, of_run, of_export = map(_log_probs, logits)
        tuning = of_run - of_base
        kept += float((of_export - of_base) @ tuning)
        whole += float(tuning @ tuning)
    return kept / whole if whole else 1.0


def _log_probs(logits: Tensor) -> Tensor:
    if len(logits) == 1:  # a reward counts as it is
        return logits.double()
    return logits.double().log_softmax(-1)


def share_kept_in_server(before: Tensor, trained: Tensor, served: Sequence[dict[int, float]]) -> float:
    """Returns the share of the tuning that a server keeps: 1 - KL(trained || served) / KL(trained || before).

    It is at least 0. Quantising adds noise in every direction, which the projection of `share_kept` would not see. A
    server gives only its likeliest tokens' log-probabilities, so in both divergences all the other tokens are lumped
    together.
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
    """Returns KL(p || q) for the probabilities of some tokens, with all the other tokens lumped together."""
    p, q = _with_the_rest(p), _with_the_rest(q)
    return float((p * (p / q).log()).sum())


def _with_the_rest(probabilities: Tensor) -> Tensor:
    rest = (1 - probabilities.sum()).clamp(min=1e-6)  # a server's add up only as well as fp32 does
    return torch.cat([probabilities.clamp(min=1e-30), rest[None]])
