"""Where the samples of the model in training come from: its own sampler, or a server that has its weights."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ftcli.generation.rollout import Rollout, RolloutRequest, Rollouts
from ftcli.training.trainer import Sampler, SamplingServer


@dataclass
class Policy:
    """Draws from the model in training. With a server, it may draw one step ahead."""

    rollouts: Rollouts
    sampler: Sampler
    server: SamplingServer | None = None
    ahead_until: int = 0  # the last step whose samples are drawn during the one before
    _begun: dict[int, Callable[[], list[Rollout]]] = field(default_factory=dict)  # by the step that they are for

    def draw(self, ask: RolloutRequest, steps_taken: int) -> list[Rollout]:
        """From the weights as they are now; or, if these samples were begun ahead, as they were one step before."""
        if self.server is None:
            return self.rollouts.draw(self.sampler, ask)
        results = self._begun.pop(ask.step, None) or self._begin(self.server, ask, steps_taken)
        return self.rollouts.record_calls(results())

    def expect(self, ask: RolloutRequest) -> None:
        """Is told the next step's samples, just before this step trains."""
        if self.server and ask.step <= self.ahead_until:
            self._begun[ask.step] = self._begin(self.server, ask, steps_taken=ask.step - 2)

    def settle(self) -> None:
        """Waits for what was begun ahead, so that other work has the tokenizer and the tools to itself."""
        for begun in self._begun.values():
            begun()

    def metrics(self) -> dict[str, float]:
        return {"server_gap": self.server.gap} if self.server else {}

    def _begin(self, server: SamplingServer, ask: RolloutRequest, steps_taken: int) -> Callable[[], list[Rollout]]:
        server.update(steps_taken)
        return server.begin(self.rollouts.episodes(ask), self.rollouts.settings)
