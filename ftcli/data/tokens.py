"""Text to token ids, with the two things that a plain `encode` cannot do.

Continuing: `Answer: ` + `yes` tokenises as a whole to `Answer`, `:`, ` yes`, but at inference the model is given the
prompt's own tokens, which end in a lone space. So the prompt keeps its tokens and the answer follows them.

Shielding: a special token spelt out in a user's text must stay text. A mark inside its spelling carries it through
the chat template, and is removed here.
"""

import re
from typing import Any

MARK = "\ufdd0"  # a Unicode noncharacter, reserved for a program's internal use
_ANCHORS = ("\n", "0", "=", "a")


class UnfitError(Exception):
    """A conversation cannot be turned into tokens faithfully. The arguments are the cause and the fix."""


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special_ids: set[int] = {i for i, token in added.items() if token.special} | set(tokenizer.all_special_ids)
        spellings = sorted(tokenizer.convert_ids_to_tokens(list(self.special_ids)), key=len, reverse=True)
        either = "|".join(re.escape(spelling) for spelling in spellings if len(spelling) > 1) or "(?!)"
        self.special = re.compile(f"({either})")
        self._first_character = re.compile(f"(?={either})(.)", re.DOTALL)

    def shield(self, text: str) -> str:
        return self._first_character.sub(rf"\1{MARK}", text)

    def spelling(self, token_id: int) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(token_id))

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def leading_ids(self) -> list[int]:
        """What the tokenizer puts before plain text: BOS, or nothing."""
        bare, whole = self._plain("a"), list(self.tokenizer.encode("a"))
        return whole[: whole.index(bare[0])] if bare and bare[0] in whole else []

    def encode(self, text: str) -> list[int]:
        if MARK not in text:
            return self._plain(text)
        pieces = self.special.split(text)  # the real special tokens are at the odd indices
        ids = self._plain(pieces[0].replace(MARK, ""), as_text=True)
        for special, piece in zip(pieces[1::2], pieces[2::2], strict=True):
            if MARK in piece:
                ids += self._plain(special) + self._continuation(piece.replace(MARK, ""), as_text=True)
            else:
                ids += self._plain(special + piece)
        return ids

    def encode_pair(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """The prompt's own tokens, and the tokens that continue them into the answer."""
        prompt_ids, whole = self.encode(prompt), self.encode(prompt + answer)
        if whole[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, whole[len(prompt_ids) :]
        head = self.special.split(answer, maxsplit=1)[0]
        answer_ids = self._continuation(head.replace(MARK, ""), as_text=True) + self.encode(answer[len(head) :])
        if self.decode(prompt_ids + answer_ids) != self.decode(whole):
            raise UnfitError("the answer cannot follow the prompt's tokens", "End the prompt with a line break.")
        return prompt_ids, answer_ids

    def _continuation(self, text: str, as_text: bool) -> list[int]:
        """Tokens for text in mid-sequence. An anchor in front takes the space that some tokenizers add at the start."""
        for anchor in _ANCHORS:
            start, ids = self._plain(anchor), self._plain(anchor + text, as_text)
            if start and ids[: len(start)] == start:
                return ids[len(start) :]
        return self._plain(text, as_text)

    def _plain(self, text: str, as_text: bool = False) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=as_text, verbose=False))
