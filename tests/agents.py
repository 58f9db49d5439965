"""A small agent's recipe, and rollouts of three turns that are fixed in advance."""

from itertools import product

import torch
from toys import END, save_model, tiny_model, toy_tokenizer

from ftcli.data.encode.chat_template import CHATML_TOOLS
from ftcli.generation.vllm_client import server_seed

TOKENIZER = toy_tokenizer()
KEEPS = CHATML_TOOLS.read_text()
# Both write reasoning. This one keeps it in every turn, and that one only in the last.
_REASONED = ' ~ ("<think>" ~ message.reasoning_content ~ "</think>" if message.reasoning_content WHEN else "") ~ '
TEMPLATES = {
    name: KEEPS.replace(' ~ (message.content or "")', _REASONED.replace("WHEN", when) + '(message.content or "")')
    for name, when in (("keeps", ""), ("drops", "and loop.last"))
}
CODE = """
class Shelf:
    def reset(self, category, **row):
        self.words, self.looks = category.split(), 0
        return " Look."

    def at(self, i: int) -> str:
        '''Reads.

        Args:
            i: Where.
        '''
        self.looks += 1
        return self.words[i]

    def get_reward(self):
        return self.looks


class Talker:
    def reset(self, **row):
        self.heard = 0

    def get_user_reply(self, text):
        self.heard += len(text)
        return f"Go on, {self.heard}."

    def get_reward(self):
        return self.heard / 10


def brief(completions, environments, **_):
    return [0.1 * one.looks - len(messages[-1]["content"]) / 10 for messages, one in zip(completions, environments)]
"""
PARAMETERS = {"type": "object", "properties": {"i": {"type": "integer", "description": "Where."}}, "required": ["i"]}
SCHEMA = {"name": "at", "description": "Reads.", "parameters": PARAMETERS, "return": {"type": "string"}}


def call(index):
    return f'<tool_call>\n{{"name": "at", "arguments": {{"i": {index}}}}}\n</tool_call>'


def turns_of(member):
    """Each turn's reasoning and the rest. The third member's first call is not spaced as the template would."""
    first = call(0).replace(": 0", ":0") if member == 2 else call(0)
    return [("Hello", first), ("hm" * (member + 1), call(9 * (member % 2))), ("so", "parcel" + "!" * member**2)]


def spelt(text):
    """A character at a time, which is not how the tokenizer would have it."""
    return [token for letter in text for token in TOKENIZER.encode(letter, add_special_tokens=False)] + [END]


def script(request):
    """The fixed turn that a request to the server is for."""
    for row, member, turn in product(range(2), range(3), range(3)):
        if request["seed"] == server_seed((0, 1, row, member, turn)[: 5 if turn else 4]):
            return spelt("<think>{}</think>{}".format(*turns_of(member)[turn]))
    return None


def talkative(folder):
    """A random model that stops every few tokens."""
    model = tiny_model("phi", max_position_embeddings=2048, num_hidden_layers=1)
    with torch.no_grad():
        model.lm_head.bias[END] = 4.5
    return save_model(model, folder)


def set_up(project, environment="Shelf", template="keeps"):
    (project.folder / "shelf.py").write_text(CODE)
    (project.folder / "template.jinja").write_text(TEMPLATES[template])
    project.recipe |= {
        "base_model": str(talkative(project.folder / "model")),
        "preprocessing": {"chat_template": "template.jinja"},
        "optimizer": {"type": "sgd", "learning_rate": 0.1, "max_grad_norm": None, "warmup": 0, "schedule": "constant"},
    }
    project.recipe["data"]["shuffle"] = False
    project.recipe["trainer"] |= {
        "type": "grpo",
        "environment": f"shelf.py:{environment}",
        "rewards": ["shelf.py:brief"] * (environment == "Shelf"),
        "max_turns": 3,
        "group_size": 3,
        "batch_size": 2,
        "max_steps": 1,
        "sampling": {"max_new_tokens": 400 if environment == "Shelf" else 90},
    }
