"""What the process's other threads are doing."""

import sys
import threading
import traceback


def other_threads_use_torch() -> bool:
    """Then the dispatcher's table must not change, and no CUDA graph may be recorded."""
    stacks = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    homes = (frame.f_globals.get("__name__", "") for top in stacks for frame, _ in traceback.walk_stack(top))
    return any(home.startswith(("torch.nn", "torch.autograd", "torch.optim", "flag_gems")) for home in homes)
