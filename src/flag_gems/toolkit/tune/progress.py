"""Shows a tuner's progress on stderr."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from flag_gems.toolkit.tune.tuner import Summary


@contextlib.contextmanager
def showing_progress(console: Console) -> Iterator[Callable[[Summary], None]]:
    """A bar on a terminal. A log gets a line for each class."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # A thread that redraws would take the interpreter's lock from the launches being timed.
    options = {"transient": True, "auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, disable=not console.is_terminal, **options) as progress:  # type: ignore[arg-type]
        bar = progress.add_task("Tuning", total=None)

        def show(summary: Summary) -> None:
            done = len(summary.outcomes)
            progress.update(bar, completed=done, total=done + summary.remaining, refresh=True)
            if done and not console.is_terminal:
                last = summary.outcomes[-1]
                console.print(f"Tuning {done}/{done + summary.remaining}: {last.op}, {last.shape_class}")

        yield show
