# /// script
# requires-python = ">=3.11"
# dependencies = ["openenv==0.10.0"]
# ///
"""Serves an OpenEnv environment on loopback: a digit is to be guessed in three tries. Its argument is the port."""

import re
import sys
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

TRIES = 3


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class Guessing(Environment[Guess, Hint, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True  # each connection has an instance
    _digit = _tries = 0

    def reset(self, seed: int | None = None, episode_id: str | None = None, **more: Any) -> Hint:
        self._digit = 1 + (seed or 0) % 9
        self._tries = 0
        return Hint(text="Guess my digit, from 1 to 9. Say only the digit.")

    def step(self, action: Guess, timeout_s: float | None = None, **more: Any) -> Hint:
        """Ends when the guess is right or the tries are used up. The last guess earns more the nearer it is."""
        self._tries += 1
        found = re.search(r"\d", action.text)
        guess = int(found[0]) if found else -9
        if guess == self._digit or self._tries == TRIES:
            return Hint(text="", done=True, reward=1 / (1 + abs(guess - self._digit)))
        return Hint(text="Higher." if guess < self._digit else "Lower.", reward=0.0)

    @property
    def state(self) -> State:
        return State(step_count=self._tries)


if __name__ == "__main__":
    app = create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=64)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
