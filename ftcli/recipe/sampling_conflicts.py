"""Conflicts among the keys of the trainers that sample: gkd and grpo, with their rewards, tools and server."""

from collections.abc import Iterator
from importlib.util import find_spec

from ftcli.recipe.conflict import Conflict
from ftcli.recipe.models import Lora
from ftcli.recipe.sampling import SERVER_KEYS
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Chord, Gkd, Grpo, Samples
from ftcli.recipe.values import Section


def sampling_conflicts(recipe: Recipe) -> Iterator[Conflict]:
    """None, for a trainer that draws no samples."""
    trainer = recipe.trainer
    if not isinstance(trainer, Gkd | Grpo):
        return
    yield from _gkd(trainer) if isinstance(trainer, Gkd) else _grpo(trainer)
    if not trainer.sampling.temperature and (trainer.sampling.top_k or trainer.sampling.top_p < 1):
        yield Conflict("trainer.sampling", "top_k and top_p have no effect at temperature 0", "Remove them.")
    for key, file in recipe.code_files().items():
        if not file.is_file():
            yield Conflict(key, f"{file} does not exist", "Correct the path.")
    if trainer.server_options:
        yield from _server(trainer, recipe)
    else:
        yield from _idle(trainer.sampling, "trainer.sampling", SERVER_KEYS, "unless engine is vllm")


def _idle(section: Section, key: str, names: tuple[str, ...], when: str) -> Iterator[Conflict]:
    """Those of a section's keys that are set, and have no effect."""
    for name in names:
        if getattr(section, name) != type(section).model_fields[name].get_default(call_default_factory=True):
            yield Conflict(f"{key}.{name}", f"has no effect {when}", "Remove it.", (f"{key}.engine",))


def _gkd(trainer: Gkd) -> Iterator[Conflict]:
    if trainer.on_policy == 1:
        yield from _idle(trainer, "trainer", ("teacher_samples", "sft_weight"), "when on_policy is 1")
    if not trainer.on_policy and not trainer.teacher_samples:
        yield from _idle(trainer, "trainer", ("sampling",), "when nothing is sampled")
    elif not trainer.on_policy:
        yield from _idle(trainer.sampling, "trainer.sampling", ("engine",), "when only the teacher samples")
    if trainer.server_options:
        yield from _idle(trainer.sampling, "trainer.sampling", ("max_importance",), "on gkd")


def _grpo(trainer: Grpo) -> Iterator[Conflict]:
    if trainer.updates == 1:
        yield from _idle(trainer, "trainer", ("clip_low", "clip_high", "ratio"), "unless updates is above 1")
    if not trainer.beta:
        yield from _idle(trainer, "trainer", ("reference",), "when beta is 0")
    if not trainer.agent_options:
        yield from _idle(trainer, "trainer", ("max_turns", "tool_timeout"), "without tools or an environment")
    if not trainer.rewards and not trainer.environment:
        fix = "List some, as in rewards: [math], or give an environment that has get_reward."
        yield Conflict("trainer.rewards", "is missing", fix, ("trainer.environment",))
    if not trainer.sampling.temperature or trainer.sampling.top_k == 1:
        yield Conflict("trainer.sampling", "is greedy, so a group's samples would all be alike", "Let it draw.")
    for name in ("max_steps", "eval_every", "save_every"):
        if isinstance(steps := getattr(trainer, name), int) and steps % trainer.updates:
            cause = "falls between the updates on one set of samples"
            yield Conflict(f"trainer.{name}", cause, f"Write a multiple of trainer.updates, {trainer.updates}.")
    for index, reward in enumerate(trainer.rewards):
        if reward.type == "math" and find_spec("math_verify") is None:
            fix = "Install ftcli with its math extra, as in pip install '.[math]'."
            yield Conflict(f"trainer.rewards.{index}", "needs math-verify, which is not installed", fix)
    if (chord := trainer.chord) and chord.peak == chord.valley and (chord.decay != Chord().decay or not chord.peak):
        cause = "decay has no effect when peak and valley are equal" if chord.peak else "has no effect at a share of 0"
        yield Conflict("trainer.chord", cause, "Remove it.")
    if trainer.chord and trainer.chord.expert and trainer.chord.expert.weight != 1:
        yield Conflict("trainer.chord.expert.weight", "has no effect", "Set trainer.chord.batch_size instead.")


def _server(trainer: Samples, recipe: Recipe) -> Iterator[Conflict]:
    options = trainer.sampling
    key = "trainer.sampling"
    if bool(options.url) == bool(options.gpus):
        fix = "Give the url of a server that is running, or the gpus to start one on."
        cause = "vllm takes url or gpus, not both" if options.url else "vllm needs url or gpus"
        yield Conflict(f"{key}.engine", cause, fix, (f"{key}.url", f"{key}.gpus"))
    elif options.url:
        yield from _idle(options, key, ("server_arguments",), "on a server that is already running")
    else:
        yield from _idle(options, key, ("api_key_variable",), "on a server that ftcli starts")
    if options.temperature and not 0.01 <= options.temperature <= 2:
        yield Conflict(f"{key}.temperature", "is outside what vLLM takes", "Write a number from 0.01 to 2.")
    if len(set(options.gpus)) < len(options.gpus):
        yield Conflict(f"{key}.gpus", "names a GPU twice", "Name each once.")
    if options.shared_folder and not options.shared_folder.is_dir():
        yield Conflict(f"{key}.shared_folder", f"{options.shared_folder} is not a folder", "Correct the path.")
    if options.ahead and trainer.updates_per_batch > 1:
        cause = "would make samples several steps stale, with trainer.updates above 1"
        yield Conflict(f"{key}.ahead", cause, "Remove one of them.")
    fix = "Remove it, or sample with the ftcli engine."
    if recipe.base_model.quantization:
        yield Conflict("base_model.quantization", "would make the model differ from vLLM's", fix)
    for name in ("dora", "modules_to_save") if isinstance(recipe.adapter, Lora) else ():
        if getattr(recipe.adapter, name):
            yield Conflict(f"adapter.{name}", "makes an adapter that vLLM does not take", fix)
