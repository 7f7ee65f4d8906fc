"""The block in a venv's `activate` that sets up the vendor's SDK."""

import os
import re
from pathlib import Path
from shlex import quote

from flag_gems.backends.backend import Backend
from flag_gems.install.errors import RequestError

_BEGIN, _END = "# >>> flag_gems >>>", "# <<< flag_gems <<<"


def expand(value: str, prefix: Path) -> str:
    """A value from backends.yaml, in which only a leading `~` and `{venv}` stand for something else."""
    return os.path.expanduser(value).replace("{venv}", str(prefix))


def sdk_paths(backend: Backend, prefix: Path) -> list[str]:
    """The scripts and folders that the backend expects the vendor's SDK to have made."""
    folders = (folder for folders in backend.prepend.values() for folder in folders)
    return [expand(path, prefix) for path in (*backend.source, *folders)]


def block(backend: Backend, prefix: Path) -> str:
    """Empty for a backend that needs nothing."""
    lines = []
    for script in (expand(script, prefix) for script in backend.source):
        warning = quote(f"flag_gems: {script} is missing; install the SDK for {backend.name}")
        lines.append(
            f"if [ -r {quote(script)} ]; then . {quote(script)}; else printf '%s\\n' {warning} >&2; fi"
        )
    lines += [f"export {name}={quote(expand(value, prefix))}" for name, value in backend.variables.items()]
    for name, folders in backend.prepend.items():
        for folder in (quote(expand(folder, prefix)) for folder in reversed(folders)):
            prepend = f'export {name}={folder}"${{{name}:+:${name}}}"'
            lines.append(f'case ":${{{name}-}}:" in *:{folder}:*) ;; *) {prepend} ;; esac')
    if backend.source or "PATH" in backend.prepend:
        lines.append(f'export PATH={quote(str(prefix / "bin"))}":$PATH"  # an SDK may bring its own python')
    if not lines:
        return ""
    note = f"# For {backend.name}. flaggems-setup replaces this block; put your own lines outside it."
    return "\n".join([_BEGIN, note, *lines, _END, ""])


def read_script(script: Path) -> str:
    return os.fsdecode(script.read_bytes()) if script.exists() else ""


def with_block(script: Path, new_block: str) -> str:
    """The script's text, with its block replaced in place and every other byte kept."""
    text = read_script(script)
    marks = list(re.finditer(rf"^[ \t]*({_BEGIN}|{_END})[ \t\r]*(?:\n|\Z)", text, re.MULTILINE))
    if not marks:
        return text + ("\n" if new_block and text and not text.endswith("\n") else "") + new_block
    if [mark[1] for mark in marks] != [_BEGIN, _END]:
        raise RequestError(
            f"{script}: expected one `{_BEGIN}` line and then one `{_END}` line. "
            "Delete what is left of the block and run this again."
        )
    return text[: marks[0].start()] + new_block + text[marks[1].end() :]
