"""Every use of Triton's private API is in this package."""

import os
import threading

language_lock = threading.RLock()
"""Held while compiling or interpreting: the interpreter patches `triton.language` for the whole process."""

# A child forked during another thread's launch would inherit the patches and a lock with no owner.
os.register_at_fork(
    before=language_lock.acquire,
    after_in_parent=language_lock.release,
    after_in_child=language_lock._at_fork_reinit,  # type: ignore[attr-defined]
)
