"""The types that describe a run: which run it is, how far it has come, and where a command starts it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ftcli.data.stream_state import Seen, seen_in_stream, stream_counts
from ftcli.disk import migrate
from ftcli.optim.rate_race import RateRace
from ftcli.recipe.pinning import stored_recipe
from ftcli.recipe.schema import Recipe
from ftcli.runs.checkpoints import Progress

FORMAT_VERSION = 1
Status = Literal["running", "finished", "failed", "stopped"]
Digests = dict[str, str]  # by file name


@dataclass(frozen=True)
class Identity:
    """All that decides a run's result. A run resumes only if this is as it was."""

    recipe: Recipe  # with defaults resolved
    fingerprints: dict[str, Any]  # the digests of the data, the models, the template and the user's code
    tokens: str  # the digest of the tokenised rows
    steps: int
    warmup_steps: int
    default_rate: float  # the learning rate when the recipe names none, as it was when the run began
    model_files: dict[str, Digests] = field(default_factory=dict)  # of each local model, by key

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"recipe": self.recipe.model_dump(mode="json")}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Identity":
        """Reads an identity from what `to_json` returned, or from a run.json."""
        return cls(
            recipe=stored_recipe(stored["recipe"]),
            default_rate=stored.get("default_rate") or migrate.default_rate(stored["recipe"]),
            fingerprints=stored["fingerprints"],
            tokens=stored["tokens"],
            steps=stored["steps"],
            warmup_steps=stored["warmup_steps"],
            model_files=stored.get("model_files", {}),
        )


@dataclass(frozen=True)
class RaceResult:
    """Which of its proven ways of computing a run found fastest."""

    without: list[str]  # the optimizations that it is faster without
    micro_batch_tokens: int
    device: str = ""  # the name of the GPU that it was timed on
    seconds: dict[str, float] = field(default_factory=dict)  # of each contender that fitted in memory, by its label

    @property
    def label(self) -> str:
        """Says what was chosen, such as "8192 tokens, without liger"."""
        return ", without ".join(filter(None, [f"{self.micro_batch_tokens} tokens", " ".join(self.without)]))


class DataFacts(BaseModel):
    """What is known of a model's training data, which may be gone by the time that the model is used."""

    model_config = ConfigDict(frozen=True)

    fingerprints: dict[str, Any] = {}  # as in Identity
    data: dict[str, Any] = {}  # each split's counts, as in the dry run
    streamed: dict[str, Any] = {}  # each streamed source's counts, at the latest checkpoint or the end
    warnings: list[str] = []
    stop_ids: list[int] = []
    has_chats: bool = True  # or it was trained on raw text alone
    has_images: bool = False
    systems: list[str] = []  # up to two of the rows' different system messages
    labels: list[str] | None = None  # the rows' different answers; none, if they are too many or too long for labels

    @property
    def train_facts(self) -> Any:
        """Returns the training split's counts, as in the dry run. They are empty if the run did not record them."""
        return self.data.get("train", {})


class RunState(DataFacts):
    """The contents of run.json: the run's identity, its progress, and what using its model needs to know.

    A field that has a default may be absent from a stored run, and is written only once it has been set.
    """

    format_version: int
    status: Status
    last_step: int = 0  # once it has finished or stopped
    model_step: int | None = None  # of the weights in model/
    signal: int = 0  # that stopped it
    failing_tools: list[str] = []  # a warning for each tool whose calls all failed, when it finished
    drift: float | None = None  # of the weights in model/ from the base, in nats a token
    suspect_rows: list[dict[str, Any]] = []  # each a results.SuspectRow
    learning_rate: float | None = None  # the peak, once it is known
    rate_race: RateRace | None = None  # under optimizer.learning_rate: auto

    # Which run this is; see Identity.
    recipe: dict[str, Any]
    fingerprints: dict[str, Any]
    tokens: str
    steps: int
    warmup_steps: int
    default_rate: float | None = None
    model_files: dict[str, Digests] = {}
    branch: str | None = None  # the base model's revision, before it was pinned to a commit
    earlier_folders: list[str] = []  # where it was before it was moved or copied, which an edited recipe.yaml may name

    # How it ran.
    engine: str = ""
    world_size: int = 1
    device: str = ""
    layout: str = ""
    flex_attention: bool = False
    head: str = ""
    compiled: bool = False
    optimizations: list[str] = []  # those that were on at the start
    race: RaceResult | None = None
    memory: dict[str, Any] = {}  # the plan, as in the dry run
    parameters: int = 0
    trained_parameters: int = 0
    versions: dict[str, str] = {}
    may_have_misread_fp8: bool = False  # never stored; see disk/migrate.py

    @property
    def identity(self) -> Identity:
        """Returns the stored recipe and fingerprints, to compare with another run's."""
        return Identity.from_json(dict(self))

    @property
    def peak_rate(self) -> float | None:
        """Returns the peak learning rate, or None while a race has still to choose it."""
        written = self.recipe["optimizer"]["learning_rate"]
        return self.learning_rate if written == "auto" else float(written)

    @property
    def has_clean_evaluation(self) -> bool:
        """Returns whether the rows of data.eval are known to have been kept out of training."""
        data = self.identity.recipe.data
        is_unknown = data.streams and data.on_overlap == "keep"
        return not (is_unknown or self.data.get("eval", {}).get("also_trained"))

    def having_streamed(self, data_state: dict[str, Any]) -> "RunState":
        """Returns a copy with a stream's counts, and with what its rows have shown beyond the sample."""
        if not data_state:
            return self
        train = self.data["train"]
        sampled = Seen(
            systems=self.systems,
            labels=self.labels or None,
            longest=train["lengths"]["max"],
            long_answer=train["long_answer"],
        )
        seen = sampled | seen_in_stream(data_state)
        train = train | {"lengths": train["lengths"] | {"max": seen.longest}, "long_answer": seen.long_answer}
        data = self.data | {"train": train}
        return self.updated(
            streamed=stream_counts(data_state), systems=seen.systems, labels=seen.labels or [], data=data
        )

    def updated(self, **changes: Any) -> "RunState":
        """Returns a copy with these fields set."""
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class Start:
    """Where training starts: at step 0, from a checkpoint, or nowhere because it has finished."""

    replace: bool = False  # what the folder holds is to be removed
    earlier: Identity | None = None  # this run, as it was when it last ran
    checkpoint: Path | None = None
    progress: Progress | None = None
    finished: RunState | None = None  # run.json, if there is nothing left to do
