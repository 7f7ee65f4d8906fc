import contextlib
import sys


@contextlib.contextmanager
def our_python_calls():
    """Collects the name of each of flag_gems' functions that this thread enters."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("flag_gems"):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)
