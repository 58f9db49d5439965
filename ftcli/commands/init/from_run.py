"""`ftcli init --from-run`: what a new recipe takes over from the run whose model it goes on training."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ftcli.commands.init.convert.ledger import literal
from ftcli.commands.init.survey import TASKS, Survey
from ftcli.data.formats.messages import holds_messages
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.records import DataError, loose
from ftcli.errors import InputError
from ftcli.recipe import template
from ftcli.recipe.data import Columns, Task
from ftcli.recipe.locations import relocated
from ftcli.recipe.schema import Recipe
from ftcli.recipe.shaping import holds_tools
from ftcli.runs.folder import open_run


@dataclass(frozen=True)
class EarlierRun:
    """A finished run."""

    model: Path
    recipe: Recipe
    systems: list[str]  # up to two of its rows' different system messages

    def columns(self, seen: Survey, trainer: str, chosen: dict[str, str]) -> dict[str, str]:
        """The new rows' column keys, with the run's system message, prompt template and tools where they fit."""
        source = self.recipe.data.completed(next(self.recipe.data.sources("train"))[1])
        system = source.system or (literal(self.systems[0]) if len(self.systems) == 1 else "")
        carried = {"system": system, "tools": source.tools if holds_tools(source.tools or "") else None}
        carried |= self._prompts(source, seen, TASKS[trainer], chosen)
        columns = dict(chosen)
        for name, text in carried.items():
            is_given = name in chosen and name not in ("prompt", "fallback_prompt")
            if text and not is_given and seen.data_format(columns | {name: text}, TASKS[trainer]):
                columns[name] = text
        return columns

    def _prompts(self, source: Columns, seen: Survey, task: Task, chosen: dict[str, str]) -> dict[str, str | None]:
        """As they were, if the new rows have their columns. One with a single column gets the new rows' prompt."""
        names = template.columns(source.prompt or "")
        try:
            own = RecordParser(Columns.model_validate(chosen), task).data_format(seen.records[0]).prompt
        except DataError:
            return {}
        is_bare = own is not None and template.split(own)[::2] == ("", "")
        if not (names and is_bare) or any(map(holds_messages, seen.records[0].fields.values())):
            return {}
        if {*map(loose, names)} <= {*map(loose, seen.samples)}:
            return {"prompt": source.prompt, "fallback_prompt": source.fallback_prompt}
        return {"prompt": str(source.prompt).replace(f"{{{names[0]}}}", str(own))} if len(set(names)) == 1 else {}

    def preprocessing(self, has_images: bool) -> Iterator[str]:
        """The lines of that section. The saved model brings its chat template and its new tokens."""
        kept = {"global_max_sequence_length", "overflow", "keep_prompt", "chat_template_args", "special_tokens"}
        kept |= {"max_image_pixels"} if has_images else set()
        options = self.recipe.preprocessing
        values = options.model_dump(mode="json", exclude_defaults=True, include=kept)
        values |= {"chat_template": "none"} if options.chat_template == "none" else {}
        yield from ["preprocessing:"] * bool(values)
        yield from (f"  {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def open_earlier(path: Path) -> EarlierRun:
    """It must have a model that generates text."""
    folder, state = open_run(path)
    recipe = relocated(state.identity.recipe, folder.path.absolute())
    if not folder.has_model() or path.parent.name == "checkpoints":
        raise InputError(
            f"--from-run: {path} is not a finished run.\n  Let `ftcli train` finish it, and give its folder."
        )
    if recipe.trainer.task == Task.SCORED_PAIRS:
        raise InputError(f"--from-run: {path} is a reward model.\n  For grpo, list it in trainer.rewards instead.")
    return EarlierRun(folder.model.absolute(), recipe, state.systems)
