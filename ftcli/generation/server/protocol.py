"""This module has the requests, the answers and the errors of OpenAI's chat completions API."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ftcli.data.formats.conversation import Call, Conversation
from ftcli.data.formats.messages import read_messages
from ftcli.data.formats.tool_use import read_tools, with_results_in_order
from ftcli.data.records import DataError, Record

MAX_BODY = 16 << 20  # bytes
# Parameters that say nothing about the answer.
_BOOKKEEPING = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
# Parameters that are not implemented, each with the value at which it asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
_SOURCE = "request"


class ApiError(Exception):
    """A request is refused. OpenAI's clients raise the exception that goes with `status`."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Function(BaseModel):
    name: str


class _NamedTool(BaseModel):
    function: _Function


_Tokens = Annotated[int, Field(ge=1, le=10**6)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatRequest(BaseModel):
    """Holds the parameters of a chat completion that take effect. `top_k` and `chat_template_kwargs` are vLLM's."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: _Tokens | None = None
    max_completion_tokens: _Tokens | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: int | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def from_body(cls, body: bytes) -> "ChatRequest":
        """Parses a request. Raises an ApiError for any parameter that is wrong, or that would have no effect."""
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(f"{name or 'The body'}: {first['msg']}.", "invalid_value", name) from None
        for name, value in (request.model_extra or {}).items():
            if name not in _BOOKKEEPING and value not in (None, _NEUTRAL.get(name)):
                raise ApiError(f"{name} is not supported. Leave it out.", "unsupported_parameter", name)
        return request

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def must_call(self) -> bool:
        """Returns whether the answer has to be a tool call."""
        return self.tool_choice not in (None, "auto", "none")

    def conversation(self) -> Conversation:
        """Reads the messages and the tools as those of a row of data are read. A named tool is offered alone."""
        record = Record(_SOURCE, 1, {"messages": list(map(_with_text_parts, self.messages)), "tools": self.tools})
        try:
            messages = with_results_in_order(read_messages(record, "messages", trained=False, before=[]), _SOURCE)
            tools = read_tools(record, "tools")
        except DataError as error:
            raise refusal(error, "messages") from None
        if not messages or messages[-1].role == "assistant":
            raise ApiError("The last message must be the user's or a tool's.", "invalid_value", "messages")
        if isinstance(self.tool_choice, _NamedTool):
            tools = [tool for tool in tools or () if tool["function"]["name"] == self.tool_choice.function.name]
        if self.must_call and not tools:
            raise ApiError("tool_choice asks for a tool that is not among tools.", "invalid_value", "tool_choice")
        arguments = dict(self.chat_template_kwargs or {})
        if self.reasoning_effort:
            arguments["reasoning_effort"] = self.reasoning_effort
        return Conversation(_SOURCE, tuple(messages), None if self.tool_choice == "none" else tools, arguments or None)


def _with_text_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with its content as parts of text, and refuses any other content.

    In a row of data, content may name an image's file or URL, which a request must not make us open.
    """
    content = message.get("content")
    if content is None and "value" not in message and message.get("role") == "assistant":
        return message
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list) or not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        raise ApiError("A message's content must be text. Images are not supported.", "unsupported_value", "messages")
    texts = [part.get("text") for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ApiError("A part of a message lacks its text.", "invalid_value", "messages")
    return message | {"content": [{"type": "text", "text": "".join(map(str, texts))}]}


def refusal(error: DataError, param: str) -> ApiError:
    """Returns a fault that was found in reading a request as the API's error."""
    _, cause, fix, _ = error.args
    return ApiError(f"The request cannot be used: {cause}. {fix}", "invalid_value", param)


class Piece(NamedTuple):
    """Holds the text that an answer has gained. The first piece is empty, and says that the request is accepted."""

    content: str = ""
    reasoning: str = ""

    def as_delta(self) -> dict[str, Any]:
        fields = {"content": self.content, "reasoning_content": self.reasoning}
        return {name: text for name, text in fields.items() if text}


class Choice(NamedTuple):
    """Holds one whole answer."""

    content: str
    reasoning: str
    calls: tuple[Call, ...]
    is_cut_off: bool
    prompt_tokens: int
    tokens: int

    @property
    def finish_reason(self) -> str:
        if self.is_cut_off:
            return "length"
        return "tool_calls" if self.calls else "stop"

    def as_message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.calls:
            message |= {"content": self.content or None, "tool_calls": self.tool_calls()}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        return message

    def tool_calls(self) -> list[dict[str, Any]]:
        """Returns the calls as the API has them, with their arguments as JSON text."""
        written = [call.as_written() for call in self.calls]
        for call in written:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return written


def usage_of(choices: list[Choice]) -> dict[str, int]:
    """Returns the tokens of a request's prompt and of all its answers."""
    prompt, answers = choices[0].prompt_tokens, sum(choice.tokens for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
