"""What the tools' processes share: the work, and how it is measured. A peer's environment has no ftcli."""

import json
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

RECORDS, RANK, LEARNING_RATE = 8, 16, 2e-4
SEED = 0
GROUP, SAMPLE_TOKENS = 8, 128


@dataclass(frozen=True)
class Job:
    trainer: str
    folder: str  # with rows.jsonl, recipe.yaml and tokens.jsonl
    model: str = ""
    teacher: str = ""
    start: str = ""  # a safetensors file: LoRA's A matrices, and the reward head
    steps: int = 1
    precision: str = "fp32"
    adapter: bool = True
    micro_batch: int = 1  # a peer's, in records or samples
    checkpointing: bool = False  # a peer's
    tool: str = ""
    launched: float = 0.0


@dataclass
class Result:
    seconds: float = 0.0  # from a ready model to the end of the last step
    first_step: float = 0.0  # from the launch of the process to the end of the first
    memory: float = 0.0
    checks: list[float] = field(default_factory=list)  # each step's loss and gradient norm
    sampled_tokens: int = 0
    computed_tokens: int = 0  # by the model that trains, with padding
    scored_tokens: int = 0  # ftcli's alone, as is the next
    matrix_rate: float = 0.0  # the machine's, just before and after


def peak_resident() -> int:
    """getrusage would count what the parent held when it started this process."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


class Clock:
    def __init__(self) -> None:
        self.job, self.result, self._started = Job(**json.loads(sys.argv[1])), Result(), 0.0

    def start(self) -> None:
        self._started = time.time()

    def step(self, loss: float, gradient_norm: float, sample_length: float) -> None:
        """The memory is the GPU's if there is one, else the process's."""
        import torch

        self.result.checks += [float(loss), float(gradient_norm)]
        self.result.sampled_tokens += round(sample_length * RECORDS * GROUP)
        self.result.seconds = time.time() - self._started
        self.result.first_step = self.result.first_step or time.time() - self.job.launched
        on_gpu = torch.cuda.is_available()
        self.result.memory = torch.cuda.max_memory_allocated() if on_gpu else peak_resident()

    def save(self) -> None:
        Path(self.job.folder, "result.json").write_text(json.dumps(asdict(self.result)))
