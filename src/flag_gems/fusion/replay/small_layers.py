"""Layers too small to gain from fusion alone gain most from replay. This says when to capture them for it."""

import math
import time

from flag_gems.runtime import policy


class SmallLayers:
    """They are given up if most of their calls still run eagerly, which is slower than their own code."""

    def __init__(self) -> None:
        self._due = self._judged = math.inf
        self._calls = self.replays = 0
        self._is_first_trial = True

    def are_due(self) -> bool:
        return time.monotonic() >= self._due

    def take(self) -> bool:
        """Asked by each call in training."""
        now = time.monotonic()
        if self._judged == math.inf:
            self._due = now + policy.SECONDS_BEFORE_SMALL_LAYERS
            self._judged = self._due + policy.SECONDS_TO_JUDGE_SMALL_LAYERS
        if now >= self._judged and now >= self._due:
            # The first seconds may all have gone to compiling and recording.
            if not self._is_first_trial and 2 * self.replays < self._calls:
                self._due = math.inf
            self._judged, self._is_first_trial = now + policy.SECONDS_TO_JUDGE_SMALL_LAYERS, False
            self._calls = self.replays = 0
        self._calls += now >= self._due
        return now >= self._due
