"""Builds what gives a teacher its own prompts: its context, its template and its tokens. It loads no weights."""

from pathlib import Path

from ftcli.build.tokenizer import merger_for
from ftcli.data.encode.chat_template import arguments_taken
from ftcli.data.encode.merging import Merger
from ftcli.data.formats.conversation import Conversation, Message, Part
from ftcli.disk.fingerprint import value_digest
from ftcli.errors import InputError
from ftcli.model.base import ModelInfo
from ftcli.model.positions import context_length
from ftcli.recipe.data import Preprocessing, Task
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Gkd
from ftcli.trainers.alignment import Aligner, Spellings
from ftcli.trainers.teacher_prompts import TeacherPrompts

CONTEXT_FILE = "trainer.teacher_context_file"


def build_teacher_prompts(options: Gkd, base: ModelInfo, student: Merger, teacher: ModelInfo) -> TeacherPrompts:
    """Returns the prompts of a teacher that has a context or its own tokenizer. `student` is the Merger of `base`."""
    context = _read_context(options.teacher_context_file) if options.teacher_context_file else ""
    max_length = context_length(teacher.text_config)
    if options.teacher_tokenizer == "student":
        return TeacherPrompts(student, student, max_length, context)
    own = _own_merger(student.options, teacher)
    ours = _spellings(base, student)
    theirs = _spellings(teacher, own)
    aligner = Aligner(ours, theirs, _lead(student, ours), _lead(own, theirs))
    return TeacherPrompts(student, own, max_length, context, aligner)


def context_fingerprint(recipe: Recipe) -> dict[str, str]:
    """Returns the digest of the text in any file of the teacher's context, by its key."""
    if isinstance(recipe.trainer, Gkd) and recipe.trainer.teacher_context_file:
        return {CONTEXT_FILE: value_digest(_read_context(recipe.trainer.teacher_context_file))}
    return {}


def _read_context(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except FileNotFoundError as error:
        raise InputError(f"{CONTEXT_FILE}: {path} does not exist.\n  Put it back.") from error
    except (OSError, UnicodeError) as error:
        raise InputError(f"{CONTEXT_FILE}: {path} cannot be read as UTF-8 text.\n  Check the file.") from error
    if not text:
        raise InputError(f"{CONTEXT_FILE}: {path} is empty.\n  Write the teacher's context in it.")
    return text


def _own_merger(students: Preprocessing, teacher: ModelInfo) -> Merger:
    """Returns the Merger for the teacher's own template, with those of the recipe's arguments that it takes."""
    template = teacher.tokenizer.get_chat_template() if teacher.tokenizer.chat_template else ""
    args = arguments_taken(template, students.chat_template_args)
    return merger_for(Preprocessing(special_tokens="text", chat_template_args=args), teacher, Task.ANSWERS)


def _spellings(model: ModelInfo, merger: Merger) -> Spellings:
    spellings = Spellings(merger.tokens, [*merger.renderer.stop_ids, *model.stop_ids])
    if not spellings.is_exact:
        cause = (
            f"trainer.teacher_tokenizer: the tokens of {model.spec.name} do not join back into the text that they "
            "came from."
        )
        raise InputError(
            f"{cause}\n  Use models with byte-level or SentencePiece tokenizers, or two models with the same tokenizer."
        )
    return spellings


def _lead(merger: Merger, spellings: Spellings) -> str:
    """Returns the white space that a template puts between its prompt and an answer, as Mistral's does."""
    messages = [Message("user", (Part("Hello\n"),)), merger.stand_in]
    text = spellings.text(merger.last_turn(Conversation("", ()), messages).answer)
    return text[: len(text) - len(text.lstrip(" \n"))]
