"""A turn under a chat template: the answer is what the finished conversation adds to the open one."""

import os
import re
from collections.abc import Collection
from typing import Any

from ftcli.data.chat_template import ANSWER, ChatTemplate, arguments
from ftcli.data.rendering import OTHER_TEMPLATE, Chat, Rendered
from ftcli.data.tokens import Tokens, UnfitError

THINK, END_THINK = "<think>", "</think>"
_INLINE = re.compile(rf"\s*{THINK}(.*?){END_THINK}\s*(.*)", re.DOTALL)
_HERE = "Hzq7"
_NO_REASONING = "have reasoning that is not trained: the chat template leaves it out, or needs chat_template_args"
_FOR_TOOLS = "Use a model whose template can express tools, or give such a .jinja file in preprocessing.chat_template."


class ChatRenderer:
    def __init__(
        self,
        tokens: Tokens,
        template: str,
        known_stops: Collection[int],
        args: dict[str, Any] | None = None,
        for_tools: str | None = None,
    ) -> None:
        self.tokens = tokens
        self.template: str | None = template
        self.templates: tuple[str, ...] = (template, for_tools or template)
        self.chat = chat = ChatTemplate(tokens, template, known_stops, args or {}, self.templates[1])
        self.leading_ids = tokens.leading_ids[:0]  # a template writes its own BOS
        self.stop_ids = list(dict.fromkeys([chat.stop_id, chat.call_stop_id]))
        self.marker_ids = sorted({*self.stop_ids, *chat.markers(chat.sample), *chat.markers(chat.tool_sample)})
        self.sample = chat.sample + chat.tool_sample
        self._stops = {i: tokens.spelling(i) for i in self.stop_ids}
        self._has_tags = THINK in template or END_THINK in template

    def turn(self, chat: Chat) -> Rendered:
        *context, answer = chat.messages
        self._require_expressible(chat)
        prompt = self.chat.render(chat.having(*context), opened=True)
        for index, message in enumerate(context):
            doubtful = message["role"] == "system" and (index or not self.chat.keeps_system or chat.tools)
            if doubtful and not _holds(prompt, message["content"]):
                raise UnfitError("the chat template leaves out the system message", "Put it in the user's message.")
        if self._has_tags and "reasoning_content" not in answer and (inline := _INLINE.fullmatch(answer["content"])):
            answer = answer | {"reasoning_content": inline[1].strip("\n"), "content": inline[2]}
        text, reasoning = self._answer(chat.having(*context, answer), prompt), answer.get("reasoning_content", "")
        if self._has_tags and (END_THINK not in text or text.startswith(END_THINK)):
            text = _with_reasoning(prompt, text, reasoning)
        names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
        if not _holds(prompt[-64:] + text, answer["content"]) or any(text.count(n) < names.count(n) for n in names):
            raise UnfitError("the chat template leaves out part of the answer", OTHER_TEMPLATE)
        stop_id = self.chat.call_stop_id if names else self.chat.stop_id
        end = text.rfind(self._stops[stop_id])
        if end < 0 or not _holds(prompt[-64:] + text[:end], answer["content"].removesuffix(self._stops[stop_id])):
            end = len(text)
        warning = "" if _holds(text, reasoning) else _NO_REASONING
        if chat.template_args and (unread := chat.template_args.keys() - arguments("".join(self.templates))):
            warning = warning or f"have a template argument that the chat template does not take, {min(unread)[:40]}"
        return Rendered(prompt, text[:end] + self._stops[stop_id], stop_id, warning)

    def whole(self, chat: Chat) -> str:
        return self.chat.render(chat)

    def _require_expressible(self, chat: Chat) -> None:
        template = self.chat
        for what, lost in (
            ("tool calls", not template.keeps_calls and any("tool_calls" in m for m in chat.messages)),
            ("tool results", not template.keeps_results and any(m["role"] == "tool" for m in chat.messages)),
            ("tools", not template.keeps_tools and chat.tools),
        ):
            if lost:
                raise UnfitError(f"has {what}, which the chat template cannot express", _FOR_TOOLS)

    def _answer(self, chat: Chat, prompt: str) -> str:
        whole = self.chat.render(chat)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template rewrites earlier turns once this one is there. So compare only what follows them.
        *earlier, last, answer = chat.messages
        context = [*earlier, last | {"content": last["content"] + _HERE}]

        def after_context(*messages: dict[str, Any]) -> str:
            return self.chat.render(chat.having(*context, *messages), opened=not messages).rpartition(_HERE)[2]

        opening, finished = after_context(), after_context(answer)
        if finished.startswith(opening):
            return finished[len(opening) :]
        # It also opens a turn in a way that a finished one does not have, such as with an empty block of thought.
        finished = after_context({key: value for key, value in answer.items() if key != "reasoning_content"})
        if finished.startswith(opening):
            return finished[len(opening) :]
        if opening.rstrip().endswith(THINK) and END_THINK in finished:
            return finished[finished.index(END_THINK) :]
        before = after_context({"role": "assistant", "content": ANSWER}).rpartition(ANSWER)[0]
        before = before if prompt.endswith(" ") else before.rstrip(" ")
        shared = os.path.commonprefix([before, finished])  # noqa: RUF071 (by character is what is meant)
        return finished[len(re.sub(r"<[^>\s]*\Z", "", shared)) :]  # never from the middle of a tag


def _with_reasoning(prompt: str, text: str, reasoning: str) -> str:
    """Some templates with think tags never write reasoning themselves, and leave that to the model."""
    end = prompt[-64:].rstrip()
    if end.endswith(THINK):
        return reasoning + (text if text.startswith(END_THINK) else f"\n{END_THINK}\n\n{text}")
    if end.endswith(END_THINK) or _holds(text, reasoning):
        return text
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}"


def _holds(text: str, part: str) -> bool:
    """Templates trim and indent, so space does not count."""
    return part in text or "".join(part.split()) in "".join(text.split())
