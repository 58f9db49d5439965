"""Defines the items of `trainer.rewards`, with a class for each kind of reward."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ftcli.recipe.marks import Mark
from ftcli.recipe.models import BaseModel
from ftcli.recipe.values import Count, PublicText, Seconds, Section, Text, WebAddress, absolute


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}. Correct it, in single quotes.") from None
    return pattern


def _in_a_file(kind: str, value: Any) -> Any:
    if not isinstance(value, str) or not re.fullmatch(r".+\.py:\w+", value):
        raise ValueError(f"does not name a {kind.lower()}. Write file.py:{kind}.")
    return absolute(value)


def file_of(name: str) -> Path:
    """Returns the path of the file in a name that is written file.py:name."""
    return Path(name.rpartition(":")[0])


FunctionName = Annotated[Text, BeforeValidator(partial(_in_a_file, "function")), Mark.PLACE]
ClassName = Annotated[Text, BeforeValidator(partial(_in_a_file, "Class")), Mark.PLACE]
Pattern = Annotated[Text, AfterValidator(_compiles)]


class _Reward(Section):
    weight: float = 1
    """This reward is multiplied by the weight before the rewards are summed."""


class _Computed(_Reward):
    timeout: Seconds = 300
    """The time limit in seconds for scoring one step's samples. For judge, the limit covers one request."""


class Math(_Computed):
    """Rewards an answer that is mathematically equal to the right one."""

    type: Literal["math"]
    """The kind of reward. docs/how-to/sampling.md describes each kind."""


class ExactMatch(_Computed):
    """Rewards an answer that is the right one, as text."""

    type: Literal["exact_match"]
    """The kind of reward."""
    pattern: Pattern | None = None
    """A regular expression. regex rewards an answer that contains a match. exact_match compares only the last match, or
    that match's first group."""


class Regex(_Computed):
    """Rewards an answer in which a pattern is found."""

    type: Literal["regex"]
    """The kind of reward."""
    pattern: Pattern
    """The regular expression to search for in the answer."""


class Json(_Computed):
    """Rewards an answer that is JSON."""

    type: Literal["json"]
    """The kind of reward."""
    keys: list[Text] = Field(default_factory=list)
    """For json: the keys that the answer's JSON object must have."""


class Length(_Computed):
    """Rewards a sample for being near a length."""

    type: Literal["length"]
    """The kind of reward."""
    target: Count = 1
    """For length: the number of tokens that gets the highest reward."""


class Python(_Computed):
    """Rewards an answer by a function of the user's."""

    type: Literal["python"]
    """The kind of reward."""
    function: FunctionName
    """For python: the reward function, as file.py:function."""
    messages: bool | None = None
    """For python: true passes the function lists of messages, and false passes it text. null uses the form that the
    rows' prompts have."""


class Judge(Section):
    """Asks a model at an OpenAI-compatible endpoint which of two answers is better."""

    type: Literal["judge"]
    """The kind of metric."""
    url: WebAddress
    """For judge: the URL of an OpenAI-compatible server, without /chat/completions. The prompts and answers are sent to
    it."""
    model: PublicText
    """For judge: the name of the judge model on that server."""
    api_key_variable: Text | None = None
    """For judge: the environment variable that holds the API key, such as OPENAI_API_KEY. null sends no key."""
    criteria: Text = "The better answer is more correct, and does more exactly what was asked."
    """For judge: the text that tells the judge what makes an answer better."""
    timeout: Seconds = 120
    """The time limit in seconds. For python, it covers scoring all the answers. For judge, it covers one request."""


class Judged(Judge, _Reward):
    """Rewards a sample by a judge's verdict on it."""


class Model(BaseModel, _Reward):
    """Rewards a sample by a reward model's score."""

    type: Literal["model"]
    """The kind of reward."""


def reward_in_full(value: Any) -> Any:
    """Expands a reward or a metric that is written as a name, or as file.py:function, into its mapping."""
    if not isinstance(value, str):
        return value
    if ".py" in value:
        return {"type": "python", "function": value}
    return {"type": value}


Reward = Annotated[Math | ExactMatch | Regex | Json | Length | Python | Judged | Model, Field(discriminator="type")]
WrittenReward = Annotated[Reward, BeforeValidator(reward_in_full, json_schema_input_type=Text | Reward)]


def reward_names(rewards: list[Reward]) -> list[str]:
    """Returns the name that each reward is logged under: its type or its function's name, numbered if it repeats."""
    names = [reward.function.rpartition(":")[2] if isinstance(reward, Python) else reward.type for reward in rewards]
    numbered = []
    for index, name in enumerate(names):
        if names.count(name) > 1:
            name = f"{name}_{names[: index + 1].count(name)}"
        numbered.append(name)
    return numbered
