"""Reads a message's content: text, or a list of parts as OpenAI, Anthropic or LLaMA-Factory write them."""

import re
from dataclasses import dataclass, field
from typing import Any

from ftcli.data.formats.columns import as_list, as_text
from ftcli.data.formats.conversation import Part
from ftcli.data.formats.images import IMAGE_KEYS, IMAGE_PARTS, UNFILLED, image_part
from ftcli.data.formats.items import Item

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_OTHER_MEDIA = ("audio", "audio_url", "input_audio", "video", "video_url", "input_video")
_NAMES_AN_IMAGE = re.compile(r"^data:|\.(png|jpe?g|webp|gif|bmp|tiff?)(\?|$)", re.IGNORECASE)
_KEYS_OF_A_PART = {"type", "text", "detail", *IMAGE_KEYS, *_OTHER_MEDIA}
_HOLD_ONLY_MEDIA = {"image_url", "source", "bytes", "base64", "data"}  # no search's hit has these beside its type
_MASKS_OF_A_PART = {"train", "weight", "loss"}
# Qwen, Bedrock and Gemini write no type, and name a part by its only key.
_NAMED_BY_KEY = {"text", "image", "toolUse", "toolResult", "reasoningContent", "functionCall", "functionResponse"}


@dataclass
class Content:
    """The text, images, reasoning, calls and results that a message's content holds."""

    parts: list[Part] = field(default_factory=list)  # its text and images
    reasoning: str = ""
    calls: list[Item] = field(default_factory=list)
    results: list[Item] = field(default_factory=list)  # Anthropic's form has them in a message of the user's


def given_keys(value: dict[str, Any]) -> set[str]:
    """Returns the keys that are not null. Arrow gives an object the keys of all the others in its column."""
    return {key for key in value if value[key] is not None}


def text_of_parts(value: Any) -> str | None:
    """Returns the text of a text part, or of a list of them. Returns None for any other value."""
    texts = []
    for part in as_list(value):
        if _kind(part) not in _TEXT_PARTS or not isinstance(_text_in(part), str):
            return None
        texts.append(_text_in(part))
    return "".join(texts) if texts else None


def _text_in(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", "content") if part.get(key) is not None), None)


def read_reasoning(item: Item, *keys: str) -> str:
    """Returns the reasoning under any of these keys. A key that holds no text, such as a switch, stays unread."""
    texts = [key for key in keys if isinstance(item.value.get(key), str) or text_of_parts(item.value.get(key))]
    value = item.take(*texts)
    return as_text(text_of_parts(value) or value, item.record, item.name)


def read_content(message: Item, role: str, images_before: int) -> Content:
    """Reads a message's content. `images_before` counts the earlier parts that wait for an image from a column."""
    value = message.take("content", "value")
    if role == "assistant" and value is None:
        value = message.take("refusal")
    if role == "tool" and value is None:  # an empty list is a result too
        value = message.value.get("content")
    listed = _as_parts(value, role)
    if listed is None:
        return Content([Part(as_text(value, message.record, f"{message.name}.content"))])
    content = Content()
    for part in message.children("content", listed):
        if _kind(part.value) in IMAGE_PARTS:  # images are given out in order, so any other index stays unread
            part.take_if("index", images_before + content.parts.count(UNFILLED))
        else:
            part.take("index")
        _add_part(content, part, role)
    return content


def _kind(part: Any) -> str | None:
    """Returns a part's type, or None for any other JSON."""
    if not isinstance(part, dict):
        return None
    keys = given_keys(part) - _MASKS_OF_A_PART
    if len(keys) == 1 and keys <= _NAMED_BY_KEY:
        return keys.pop()
    if isinstance(part.get("type"), str):
        return str(part["type"])
    return None


def _as_parts(value: Any, role: str) -> list[Any] | None:
    """Returns the content as a list of parts, or None if it is text or other JSON."""
    if not isinstance(value, list | dict):
        return None
    parts = as_list(value)
    kinds = list(map(_kind, parts))
    if role == "tool":
        are_parts = _is_result_in_parts(value)
    elif isinstance(value, dict) or None in kinds or all(map(_is_untyped_image, parts)):
        # This may be JSON that is meant as text. It counts as parts only if one is of a kind that the role can have.
        known = ("thinking", "tool_use") if role == "assistant" else IMAGE_PARTS
        are_parts = any(kind in (*_TEXT_PARTS, *known) for kind in kinds)
    else:
        are_parts = True
    if not are_parts:
        return None
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def _is_untyped_image(part: Any) -> bool:
    return isinstance(part, dict) and given_keys(part) == {"image"}


def _is_result_in_parts(value: list[Any] | dict[str, Any]) -> bool:
    """Returns whether a tool's result is parts. It may also be any JSON, such as a search's hits."""
    parts = as_list(value)
    if any(_kind(part) in (*IMAGE_PARTS, *_OTHER_MEDIA) and given_keys(part) & _HOLD_ONLY_MEDIA for part in parts):
        return True
    return bool(parts) and not _is_untyped_image(value) and all(map(_is_part_of_a_result, parts))


def _is_part_of_a_result(part: Any) -> bool:
    kind = _kind(part)
    if kind == "tool_result":
        return True
    if kind in _TEXT_PARTS:
        return isinstance(_text_in(part), str)
    if _is_untyped_image(part):  # which may also name a container's
        return not isinstance(part["image"], str) or bool(_NAMES_AN_IMAGE.search(part["image"]))
    return kind in (*IMAGE_PARTS, *_OTHER_MEDIA) and given_keys(part) <= _KEYS_OF_A_PART


def _add_part(content: Content, part: Item, role: str) -> None:
    """Adds a part to the content. A text is joined to the text before it."""
    kind = _kind(part.value)
    part.take("type")
    if kind in _TEXT_PARTS:
        before = ""
        if content.parts and not content.parts[-1].fixed:
            before = content.parts.pop().text
        separator = "\n" if before and content.calls else ""  # a call stood between the two texts
        content.parts.append(Part(before + separator + part.text("text", "value", "content", "refusal")))
    elif kind in IMAGE_PARTS and role == "assistant":
        raise part.fault("is an answer with an image", "Remove it: a model is trained to write text.")
    elif kind in IMAGE_PARTS:
        content.parts.append(image_part(part))
    elif kind in REASONING_KEYS:
        content.reasoning += read_reasoning(part, *REASONING_KEYS, "text", "value")
    elif kind in ("tool_call", "tool_use"):
        content.calls += part.children("value", part.take("value")) or [part]
    elif kind == "tool_result" and role in ("user", "tool"):
        content.results.append(part)
    elif kind in _OTHER_MEDIA:
        raise part.fault(f"is not text or an image ({kind})", "Remove it: audio and video cannot be trained.")
    else:
        cause = f"has the type {kind[:40]}" if kind else "has no type"
        raise part.fault(cause, "Use one of text, image, thinking, tool_call and tool_result.")
