"""Renders a turn with a chat template. The answer is what the finished conversation adds to the open one."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

from ftcli.data.encode.chat_template import ANSWER, ASSISTANT, CALLING, RESULT, USER, ChatTemplate, arguments, tools_for
from ftcli.data.encode.rendering import OTHER_TEMPLATE, Chat, Rendered
from ftcli.data.encode.replies.reader import END_THINK, MARKER, THINK, ReplyReader
from ftcli.data.encode.replies.reply_markers import reply_markers, shared_length
from ftcli.data.encode.replies.round_trip import proven_reader, what_is_lost
from ftcli.data.encode.tokens import Tokens, UnfitError
from ftcli.errors import InputError

_INLINE = re.compile(rf"\s*{THINK}(.*?){END_THINK}\s*(.*)", re.DOTALL)
_HERE = "Hzq7"  # marks a place in a message, so that it can be found in the rendered text
_NO_REASONING = "have reasoning that is not trained: the chat template leaves it out, or needs chat_template_args"
_STOPS_EARLY = "have a stop token inside an answer, where generation would end before the rest"
_FOR_TOOLS = "Set preprocessing.chat_template to chatml_tools, or use a model or a .jinja file that has tools."
_OTHER = "give a .jinja file in preprocessing.chat_template."


class ChatRenderer:
    """Renders prompts and answers for a model that has a chat template."""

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
        self._any_stop = [tokens.spelling(i) for i in {*self.stop_ids, *known_stops} if i < tokens.size]
        self._markers = reply_markers(chat)
        self.needs_reasoning = chat.needs_reasoning
        self.fields = arguments("".join(self.templates))
        self._has_tags = THINK in template or END_THINK in template

    @cached_property
    def replies(self) -> ReplyReader:
        """Returns the reader of what the model writes, once it has passed the check on this template."""
        tokenizer = self.tokens.tokenizer
        is_described = getattr(tokenizer, "response_template", None) and self.template == tokenizer.chat_template
        return proven_reader(self._markers, self._as_sampled, tokenizer if is_described else None)

    def turn(self, chat: Chat) -> Rendered:
        """Renders the last message as an answer. Its calls must read back as they were given."""
        turn = self._turn(chat)
        if "tool_calls" not in chat.messages[-1]:
            return turn
        if not self.replies.reads_calls:
            raise UnfitError("has tool calls, which cannot be read as the chat template writes them", _FOR_TOOLS)
        reply = self.replies.read(*self._without_stop(turn))
        lost = what_is_lost(reply, chat.messages[-1])
        if lost:
            fix = f"Correct the row, or {_OTHER}"
            raise UnfitError(f"the chat template leaves out {lost[:100]}, or writes it so that it is misread", fix)
        return turn

    def require_readable_answers(self) -> None:
        """Raises now, and not after training, if an answer cannot be read back."""
        self.replies.read("", ANSWER)

    def require_tools(self) -> None:
        """Raises unless the template writes tools, calls and results, and its calls can be read."""
        try:
            self._turn(self.chat.probe(USER, CALLING, RESULT, ASSISTANT, with_tools=True))
        except UnfitError as error:
            cause = "The chat template cannot express tools, their calls or their results."
            raise InputError(f"{cause}\n  {_FOR_TOOLS}") from error
        if not self.replies.reads_calls:
            raise InputError(f"Tool calls cannot be read as the chat template writes them.\n  {_FOR_TOOLS}")

    def _as_sampled(self, message: dict[str, Any]) -> tuple[str, str]:
        """Returns the prompt for a made-up message, and the message as a model would write it."""
        chat = self.chat.probe(USER, message)
        if self.chat.keeps_tools and "tool_calls" in message:
            chat = chat._replace(tools=tools_for(message))
        return self._without_stop(self._turn(chat))

    def _without_stop(self, turn: Rendered) -> tuple[str, str]:
        return turn.prompt, turn.answer.removesuffix(self._stops[turn.stop_id])

    def _turn(self, chat: Chat) -> Rendered:
        """Renders the last message as an answer, and raises an UnfitError if the template loses any of the chat."""
        *context, answer = chat.messages
        self._require_expressible(chat)
        prompt = self.chat.render(chat.having(*context), opened=True)
        for index, message in enumerate(context):
            # The made-up chat has shown only what becomes of a system message that comes first, without tools.
            doubtful = message["role"] == "system" and (index or not self.chat.keeps_system or chat.tools)
            if doubtful and not _holds(prompt, message["content"]):
                raise UnfitError("the chat template leaves out the system message", "Put it in the user's message.")

        answer = self._with_reasoning_apart(answer)
        text = self._answer(chat.having(*context, answer), prompt)
        reasoning = answer.get("reasoning_content", "")
        text = self._with_reasoning(prompt, text, reasoning)
        prompt_end = prompt[-64:]  # it may have begun the answer, as with an opening tag
        if not _holds(prompt_end + text, answer["content"]):
            raise UnfitError("the chat template leaves out part of the answer", OTHER_TEMPLATE)

        # Cut the text at its last stop token, unless that is one within the answer's own content.
        stop_id = self.chat.call_stop_id if "tool_calls" in answer else self.chat.stop_id
        stop = self._stops[stop_id]
        end = text.rfind(stop)
        if end < 0 or not _holds(prompt_end + text[:end], answer["content"].removesuffix(stop)):
            end = len(text)
        return Rendered(prompt, text[:end] + stop, stop_id, self._warning(chat, text, end, reasoning))

    def _with_reasoning_apart(self, answer: dict[str, Any]) -> dict[str, Any]:
        """Moves an opening block in think tags from an answer's content to its reasoning, if the template has tags."""
        if not self._has_tags or "reasoning_content" in answer:
            return answer
        inline = _INLINE.fullmatch(answer["content"])
        if not inline:
            return answer
        return answer | {"reasoning_content": inline[1].strip("\n"), "content": inline[2]}

    def _warning(self, chat: Chat, text: str, end: int, reasoning: str) -> str:
        """Returns the gravest warning about an answer whose text stops at `end`, or an empty text."""
        if any(stop in text[:end] for stop in self._any_stop):
            return _STOPS_EARLY
        if not _holds(text, reasoning):
            return _NO_REASONING
        unread = (chat.template_args or {}).keys() - self.fields
        if unread:
            return f"have a template argument that the chat template does not take, {min(unread)[:40]}"
        return ""

    def whole(self, chat: Chat) -> str:
        return self.chat.render(chat)

    def _require_expressible(self, chat: Chat) -> None:
        """Raises an UnfitError if the template would lose the chat's tools, calls or results.

        What the template kept of a made-up chat, it keeps of any. For what it did not keep, this chat is tried.
        """
        template = self.chat
        if template.needs_tools and not chat.tools:
            raise UnfitError("has no tools, and the chat template fails without them", OTHER_TEMPLATE)
        if template.drops_second_call and any(len(message.get("tool_calls", ())) > 1 for message in chat.messages):
            cause = "has several calls in a turn, and the chat template writes only the first"
            raise UnfitError(cause, f"Give each call and its result a turn, or {_OTHER}")
        roles = {message["role"] for message in chat.messages}
        for what, is_doubtful in (
            ("tool calls", not template.keeps_calls and any("tool_calls" in message for message in chat.messages)),
            ("tool results", not template.keeps_results and "tool" in roles),
            ("tools", not template.keeps_tools and chat.tools),
        ):
            if is_doubtful and _HERE not in template.render(_marked(chat, what)):
                raise UnfitError(f"has {what}, which the chat template cannot express", _FOR_TOOLS)

    def _answer(self, chat: Chat, prompt: str) -> str:
        """Returns what the template writes for the last message, from where the prompt leaves off."""
        whole = self.chat.render(chat)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template may rewrite earlier turns once this one is there. So compare only what follows them.
        *earlier, last, answer = chat.messages
        context = [*earlier, last | {"content": last["content"] + _HERE}]

        def after_context(*messages: dict[str, Any]) -> str:
            return self.chat.render(chat.having(*context, *messages), opened=not messages).rpartition(_HERE)[2]

        opening = after_context()
        finished = after_context(answer)
        rest = _continuation(opening, finished)
        if rest is not None:
            return rest
        # The prompt may rule reasoning out, as with an empty block of it.
        plain = {key: value for key, value in answer.items() if key != "reasoning_content"}
        unreasoned = finished if self.needs_reasoning else after_context(plain)
        rest = _continuation(opening, unreasoned)
        if rest is not None:
            return rest
        closer = self._markers.reasoning_closer
        if closer and opening.rstrip().endswith(closer):
            finished = unreasoned
        # The prompt ends with something that no finished turn has. The answer starts where the two part.
        frame = after_context(*self.chat.probe(ASSISTANT).messages).partition(ANSWER)[0]
        shared = shared_length(opening, finished, frame + ANSWER)
        self._require_joinable(opening[shared:], frame[shared:])
        return finished[shared:]

    def _require_joinable(self, in_prompt: str, in_answer: str) -> None:
        """Raises an UnfitError unless the answer's own start can follow the prompt's own end.

        The prompt may add a remark or a block of reasoning. It may not open the turn otherwise, or open another block.
        """
        opener = self._markers.reasoning_opener
        closer = self._markers.reasoning_closer or END_THINK
        if in_prompt.rstrip().endswith(closer):
            return
        if self._markers.opened_by(in_prompt):
            clashes = _has_words(in_answer.replace(opener, "").replace(closer, ""))
        else:
            leaves_a_block_open = len(MARKER.findall(in_prompt)) % 2 == 1
            clashes = leaves_a_block_open or (_has_words(in_prompt) and _has_words(in_answer))
        if clashes:
            cause = f"the chat template asks for an answer with {in_prompt!r}, and starts one with {in_answer!r}"
            raise UnfitError(cause, f"Training and generation would then see different text. {OTHER_TEMPLATE}")

    def _with_reasoning(self, prompt: str, text: str, reasoning: str) -> str:
        """Returns an answer's text with its reasoning in front, where the template has not put it.

        That closes a block which the prompt opens. And some templates with think tags leave writing them to the model.
        """
        closer = self._markers.reasoning_closer
        if not closer or (closer in text and not text.startswith(closer)):
            return text
        opened = self._markers.opened_by(prompt)
        if opened:
            if text.startswith(closer):
                return reasoning + text
            if opened.startswith(THINK):
                return f"{reasoning}\n{END_THINK}\n\n{text}"
            if reasoning:
                return f"{reasoning}\n{closer}{text}"
            return closer + text
        if not self._has_tags or prompt[-64:].rstrip().endswith(END_THINK) or _holds(text, reasoning):
            return text
        return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}"


def _marked(chat: Chat, what: str) -> Chat:
    """Returns the chat with _HERE in its "tools", "tool calls" or "tool results", as `what` says."""

    def in_function(item: dict[str, Any], key: str, mark: Any) -> dict[str, Any]:
        return item | {"function": item["function"] | {key: mark}}

    def in_message(message: dict[str, Any]) -> dict[str, Any]:
        if what == "tool calls" and "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                calls.append(in_function(call, "arguments", call["function"]["arguments"] | {_HERE: ""}))
            return message | {"tool_calls": calls}
        if what == "tool results" and message["role"] == "tool":
            return message | {"content": _HERE}
        return message

    if what == "tools":
        return chat._replace(tools=[in_function(tool, "description", _HERE) for tool in chat.tools or ()])
    return chat.having(*map(in_message, chat.messages))


def _continuation(opening: str, finished: str) -> str | None:
    """Returns what `finished` adds to `opening`, or None unless it starts with that apart from white space."""
    if finished.startswith(opening):
        return finished[len(opening) :]
    characters = map(re.escape, "".join(opening.split()))
    match = re.match(r"\s*" + r"\s*".join(characters), finished)
    if not match:
        return None
    rest = finished[match.end() :]
    space = opening[len(opening.rstrip()) :]
    return rest[shared_length(space, rest) :]


def _has_words(text: str) -> bool:
    """Returns whether a text has any word outside its markers."""
    return bool(re.search(r"\w", MARKER.sub("", text)))


def _holds(text: str, part: str) -> bool:
    """Returns whether `part` is in `text`. Templates trim and indent, so white space does not count."""
    return part in text or "".join(part.split()) in "".join(text.split())
