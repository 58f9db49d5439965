"""Defines the kinds of value that recipe keys take, and reads each from text."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ftcli.recipe.marks import Mark

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DURATION = r"(\d+(?:\.\d+)?) ?(s|m|min|h)"
_EPOCHS = r"(0*[1-9]\d*(?:\.\d+)?|0?\.\d*[1-9]\d*) ?epochs?"
_SIZE = r"(0*[1-9]\d*(?:\.\d+)?|0\.\d*[1-9]\d*) ?([MGT])(i?)B"


class Section(BaseModel):
    """Is the base of every section of a recipe. It refuses unknown keys, and cannot be changed."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value == "" else value


def default_type(name: str) -> BeforeValidator:
    """Returns a validator that gives a section this `type` if it has none."""

    def fill(value: Any) -> Any:
        if value == "":
            return {"type": name}
        if isinstance(value, dict):
            return {"type": name} | value
        return value

    return BeforeValidator(fill)


def absolute(value: Any) -> Any:
    """Makes a path absolute, from the folder of the recipe that it was written in, or else the working directory."""
    if not isinstance(value, str) or not value:
        return value
    if "://" in value:
        raise ValueError("is a URL. Download it and give the local path.")
    return os.path.abspath(folder_of(value) / os.path.expanduser(value))


def folder_of(value: Any) -> Path:
    """Returns the folder of the recipe that a value was written in, or else the working directory."""
    return Path(getattr(value, "folder", Path.cwd())).absolute()


def _folder_or_hub_id(value: Any) -> Any:
    if not isinstance(value, str) or not value:
        return value
    path = absolute(value)
    if HUB_ID.fullmatch(value) and not os.path.exists(path):
        return value
    return path


def is_number(value: Any) -> bool:
    """Returns whether a value is a number or a percentage, or text that spells one."""
    return isinstance(value, int | float | str) and bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e-?\d+)?%?", str(value)))


def long_form(key: str, value: Any) -> Any:
    """Expands a section that was written as one value into its mapping, such as `eval: 5` into {hold_out: 5}."""
    if not isinstance(value, str | int | float):
        return value
    if key == "eval" and is_number(value):
        return {"hold_out": value}
    if key in ("base_model", "reference", "teacher"):
        return {"name": value}
    if key == "agent":
        return {"function": value}
    if key in ("train", "eval", "expert") or key.isdecimal():
        return {"path": value}
    return value


def short_form(key: str, written: Any) -> BeforeValidator:
    """Returns a validator that lets a section be written as the value of its main key, such as a path."""
    return BeforeValidator(lambda value: long_form(key, value), json_schema_input_type=written)


def _count_or_share(value: Any) -> int | float:
    text = str(value)
    if text.isdecimal():
        return int(text)
    if is_number(text) and not text.endswith("%") and 0 <= float(text) < 1:
        return float(text)
    raise ValueError(f"{text} is neither a count nor a share. Write a whole number, or a share below 1 such as 0.05.")


def seconds(duration: str) -> float:
    """Returns the seconds in a duration such as 15min."""
    match = re.fullmatch(_DURATION, duration)
    assert match is not None
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2][0]]


def epochs_in(interval: str) -> float | None:
    """Returns the number in an interval such as 0.5 epochs, or None if the interval is not in epochs."""
    match = re.fullmatch(_EPOCHS, interval)
    return float(match[1]) if match else None


def is_size(text: str) -> bool:
    """Returns whether the text is a size such as 24GB."""
    return bool(re.fullmatch(_SIZE, text))


def size_in_bytes(size: str) -> int:
    """Returns the bytes in a size such as 24GB or 80GiB."""
    match = re.fullmatch(_SIZE, size)
    assert match is not None
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    return int(float(number) * base ** ("MGT".index(prefix) + 2))


def _path(value: Any) -> Any:
    if value == "":
        raise ValueError("has no value. Give a path.")
    return absolute(value)


def _web_address(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("is not a web address. Write one such as http://localhost:8000/v1.")
    return url


Text = Annotated[str, Field(min_length=1)]
PublicText = Annotated[Text, Mark.PUBLIC]
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, le=1e6)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
CountOrShare = Annotated[Annotated[int, Field(ge=0)] | Fraction, BeforeValidator(_count_or_share)]
PositiveCountOrShare = Annotated[Count | Annotated[float, Field(gt=0, lt=1)], BeforeValidator(_count_or_share)]
Duration = Annotated[str, Field(pattern=rf"^{_DURATION}$"), Mark.PUBLIC]
Epochs = Annotated[str, Field(pattern=rf"^{_EPOCHS}$"), Mark.PUBLIC]
Size = Annotated[str, Field(pattern=rf"^{_SIZE}$")]
AbsolutePath = Annotated[Path, BeforeValidator(_path), Mark.PLACE]
WebAddress = Annotated[Text, AfterValidator(_web_address), Mark.SECRET]
ModelName = Annotated[Text, BeforeValidator(_folder_or_hub_id), Mark.PLACE]
