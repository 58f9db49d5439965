"""An agent that knows nothing of ftcli: it uses the openai package alone.

It has two tools. After its first result it has the model summarise the conversation, and goes on from that summary.
"""

import json
from typing import Any

from openai import OpenAI

MAX_STEPS = 3
SUMMARISE = "Summarise what you have found."


def _tool(name: str, description: str, argument: str) -> Any:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [_tool("parcel_of", "Gives an order's parcel.", "order"), _tool("city_of", "Gives a parcel's city.", "parcel")]
client = OpenAI()  # ftcli points it at the policy, by OPENAI_BASE_URL and OPENAI_API_KEY


def _ask(messages: list[Any]) -> Any:
    return client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message


def answer(question: str, tables: dict[str, dict[str, str]]) -> str:
    """Returns the model's answer to a customer's question. Each tool looks its argument up in its table."""
    messages: list[Any] = [{"role": "user", "content": question}]
    for step in range(MAX_STEPS):
        message = _ask(messages)
        if not message.tool_calls:
            return str(message.content)
        messages.append(message)
        for call in message.tool_calls:
            key = str(next(iter(json.loads(call.function.arguments).values()), ""))
            result = tables.get(call.function.name, {}).get(key, "Not found.")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if step == 0:
            summary = _ask([*messages, {"role": "user", "content": SUMMARISE}]).content
            messages = [{"role": "user", "content": f"{question}\nNotes: {summary}"}]
    return ""


def rollout(row: dict[str, Any]) -> float:
    """Plays one row, and returns 1 if the answer is right."""
    tables = {"parcel_of": {row["order"]: row["parcel"]}, "city_of": {row["parcel"]: row["city"]}}
    return float(answer(row["question"], tables).strip() == f"It is in {row['city']}.")
