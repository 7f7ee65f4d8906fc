"""The log that `record=True` writes."""

import logging
import os
from pathlib import Path

from flag_gems.runtime.calls import logger

DEFAULT_PATH = "~/.flaggems/oplist.log"

_begun: set[Path] = set()


class Recording:
    """Opens its file at once, so that a bad path fails before anything is enabled."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        file = Path(path or DEFAULT_PATH).expanduser().resolve()
        if (rank := os.environ.get("RANK", "0")).isdecimal() and int(rank):  # As torchrun sets it.
            file = file.with_stem(f"{file.stem}.rank{int(rank)}")
        file.parent.mkdir(parents=True, exist_ok=True)
        # One log a process: entering `use_gems` again continues it.
        if file not in _begun:
            file.write_text("")
            _begun.add(file)
        self.handler = logging.FileHandler(file, encoding="utf-8", delay=True)
        self.handler.setFormatter(logging.Formatter("[%(levelname)s] %(name)s: %(message)s"))


_started: tuple[Recording, int] | None = None
"""With the logger's level before it."""


def record_to(recording: Recording | None) -> None:
    global _started
    if _started:
        logger.removeHandler(_started[0].handler)
        logger.setLevel(_started[1])
        _started[0].handler.close()
    _started = (recording, logger.level) if recording else None
    if recording:
        logger.setLevel(logging.DEBUG)
        logger.addHandler(recording.handler)
