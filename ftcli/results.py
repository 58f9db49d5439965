"""Defines what the commands return. Each result is also the document that `--json` prints."""

from typing import Any, Literal, NotRequired, TypedDict


class SuspectRow(TypedDict):
    """Names a training row whose loss stands out."""

    source: str  # its file and line
    loss: float


class Trained(TypedDict):
    """Holds the result of `train`. A run that was stopped has only the first five fields."""

    status: str
    output_dir: str
    steps: int
    planned_steps: int
    learning_rate: float | None  # the peak; None if the run was stopped while it raced several
    already_finished: NotRequired[bool]
    model: NotRequired[str]
    model_step: NotRequired[int]
    seconds: NotRequired[float]
    computed_tokens: NotRequired[int]
    loss: NotRequired[float]
    eval: NotRequired[dict[str, dict[str, float]] | None]  # before and after
    streamed: NotRequired[dict[str, dict[str, Any]]]  # the counts of each source that streams
    failing_tools: NotRequired[list[str]]  # a warning for each of an agent's tools whose calls all failed
    drift: NotRequired[float | None]  # from the base, in nats a token; None if it is not measured
    suspect_rows: NotRequired[list[SuspectRow]]  # the highest loss first
    advice: NotRequired[list[str]]  # what the run's measurements show, in sentences
    next: NotRequired[str]  # a command


class TokensUsed(TypedDict):
    """Counts the tokens of prompts and of their answers, as the model that answered counts them."""

    prompt: int
    answer: int


class Answer(TypedDict, total=False):
    """Holds what `generate` or `chat` gives for one prompt: a model's text, a head's output, or an error."""

    source: str
    columns: dict[str, Any]  # as the input row has them
    generated: str
    generated_reasoning: str  # these three are the parts of `generated`, if it is more than an answer
    generated_answer: str | None  # None if it ended while it was reasoning
    generated_calls: str
    generated_messages: list[dict[str, Any]]  # of an agent: its turns and its tools' results. `generated` is the last
    generated_probability: float  # from a classifier, or with choices: that of the label that was chosen
    generated_probabilities: dict[str, float]  # and of every label
    generated_labels: list[str]  # from a classifier that may give several
    generated_scores: list[float]  # of each passage: a reranker's score, or the cosine of its vector and the query's
    generated_vector: list[float]  # of the query, or of a passage that is alone
    generated_passage_vectors: list[list[float]]
    generated_sample: int  # with --samples: which of the row's samples it is, from 1
    generated_reward: float | None  # with --reward: the weighted sum; None if no reward applies
    generated_rewards: dict[str, float | None]  # and each reward, by name
    generated_tokens: TokensUsed  # from a server, or with any of those flags
    generated_kept: Literal["answer", "chosen", "rejected"] | None  # with --keep: what it is in the training rows
    stopped: bool  # by itself, and not at the length limit
    score: float  # a reward, a predicted number or an only passage's score; for a pair, the next two instead
    chosen_score: float
    rejected_score: float
    error: str  # why the row has no answer


class Interval(TypedDict):
    """Holds a value and its 95% confidence interval."""

    value: float
    low: float
    high: float


class Comparison(TypedDict):
    """Holds one metric before and after tuning, and its change."""

    base: Interval
    tuned: Interval
    change: Interval


class ClassFigures(TypedDict):
    """Says how well one label is told from the rest."""

    label: str
    rows: int  # whose right answer it is
    precision: float
    recall: float
    f1: float


class Confusion(TypedDict):
    """Counts how often one label was answered with another."""

    reference: str
    answer: str | None  # None for answers that are no label
    rows: int


class CalibrationBin(TypedDict):
    """Summarises the answers whose probability is from `low` to `high`."""

    low: float
    high: float
    rows: int
    confidence: float  # their mean probability
    accuracy: float


class Served(TypedDict):
    """Describes a server that `evaluate` asked."""

    url: str
    model: str
    sent: str  # prompt, as training built it; text, for a baked prompt; or completion, with no chat template
    same_prompt_length: int  # the prompts of which it counted the run's own number of tokens


class ModelScores(TypedDict):
    """Holds the metrics of one of the models that `evaluate` was given."""

    name: str
    metrics: dict[str, Interval]
    lead: NotRequired[dict[str, Interval]]  # the first model's value less this model's, on the same rows
    same_answers: NotRequired[int]  # the prompts that it answered as the first model did
    endpoint: NotRequired[Served]  # these two are of a server
    tokens: NotRequired[TokensUsed]


class Evaluation(TypedDict):
    """Holds the result of `evaluate`."""

    step: int  # 0 for a model that has no run
    against: str | None  # the second model, which stands in the base model's place
    data: str
    is_data_eval: bool  # the rows are from the recipe's data.eval, and not from other --data
    rows: int
    trained_rows: int | None  # how many of those rows were trained on; None if that could not be checked
    generated_rows: int  # the prompts that were answered
    references: int  # their right answers. Only a prompt of free text can have several
    sampling: dict[str, Any] | None
    choices: list[str] | None
    metrics: dict[str, Comparison]  # of the first model as `tuned`, and the second as `base`; empty if it is alone
    models: list[ModelScores]
    predictions: str | None  # a file; raw text has none
    classes: NotRequired[list[ClassFigures]]  # these three are of the first model
    confusions: NotRequired[list[Confusion]]
    calibration: NotRequired[list[CalibrationBin]]
    queries: NotRequired[int]  # for a reranker or an embedding model: the different queries that have a positive
    passages: NotRequired[int]  # and the different passages
    tool_call_turns: NotRequired[int]  # the prompts whose right answer has a call
    endpoint: NotRequired[Served]
    same_answers: NotRequired[int]  # the prompts that the server and the run answered alike
    refused_rows: NotRequired[list[str]]  # the source of each prompt that the server refused. No score includes them
    unjudged_rows: NotRequired[list[str]]  # the source of each prompt that a judge gave no verdict on


class TrialResult(TypedDict):
    """Holds the settings and the result of one run of a sweep."""

    number: int
    settings: dict[str, str]  # the value of each key that is swept
    status: Literal["waiting", "finished", "pruned", "failed"]
    run: str
    error: NotRequired[str]
    value: NotRequired[Interval]  # of the metric, once it has finished
    from_best: NotRequired[Interval]  # its value less the best trial's, on the same rows
    within_noise: NotRequired[bool]  # that interval holds 0


class Sweep(TypedDict):
    """Holds the result of `sweep`. A sweep that was stopped has no ranking, and so no best recipe or report."""

    status: Literal["finished", "stopped"]
    folder: str
    metric: str
    trials: list[TrialResult]  # the best first
    best_recipe: NotRequired[str]
    report: NotRequired[str]


class Proof(TypedDict):
    """Says how an export did when it was tried in one serving program."""

    program: str
    chats: int
    same_tokens: int  # the chats that became the tokens of training
    difference: NotRequired[float]  # for a head, whose chats are plain texts: the largest from the run's outputs
    answers: NotRequired[int]  # that it was asked for
    stopped: NotRequired[int]  # those that ended by themselves
    starts: NotRequired[int]  # answers of whose first tokens the run's model is sure
    same_starts: NotRequired[int]  # those that began with these tokens
    kept: NotRequired[float]  # the share of the way from the base model's predictions to the run's


class ExportMetric(TypedDict):
    """Holds one metric of a run and of its export, on the same rows."""

    run: Interval
    export: Interval
    lead: Interval  # the run's value less the export's


class ExportScores(TypedDict):
    """Compares a quantised or merged export with one run that it was made from, on that run's evaluation rows."""

    run: str
    rows: int
    metrics: dict[str, ExportMetric]


class Exported(TypedDict):
    """Holds the result of `export`."""

    folder: str
    step: int
    dtype: str
    difference: float  # the largest between its logits, as stock transformers loads it, and the run's
    kept: float | None  # the share of the tuning; None if the base model is no longer there to measure it by
    format: str
    file: str | None  # the GGUF file. dtype, difference and kept are of the folder that it was converted from
    quantization: str | None
    adapter_only: bool
    baked: bool
    can_bake: bool
    client_sends: list[str]  # beyond its text, for the model to see what it was trained on
    proofs: list[Proof]
    scores: list[ExportScores]
    serve: list[str]  # commands, of which any one serves it


class Pushed(TypedDict):
    """Holds the result of `push`."""

    repo: str
    url: str
    private: bool
    files: list[str]
    bytes: int


class CheckResult(TypedDict):
    """Holds the result of one of `doctor`'s checks."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str  # what was seen; for a failure the fix too, and for a skipped check the reason


class Speed(TypedDict):
    """Holds one tool's speed and memory, as `doctor` measured them."""

    model: str  # its family
    parameters: int
    precision: str
    tokens_per_second: float
    matrix_rate: float  # operations a second, in a large product
    matrix_share: float  # of that rate, for the arithmetic that the tokens need
    peak_bytes: int
    estimated_bytes: int | None  # ftcli's plan for its own run
    first_loss: float


class Installed(TypedDict):
    """Lists the software on this machine."""

    system: str
    driver: str | None  # NVIDIA's
    versions: dict[str, str | None]  # None for what is not installed, here and in the next
    extras: dict[str, str | None]


class Diagnosis(Installed):
    """Holds the result of `doctor`."""

    passed: bool  # no check failed
    device: dict[str, Any] | None
    free_bytes: dict[str, int] | None
    checks: list[CheckResult]
    speed: dict[str, Speed]  # of ftcli, and of a plain loop
