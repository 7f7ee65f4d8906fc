"""The ops that a name or a project's folder stands for."""

from dataclasses import dataclass
from pathlib import Path

from flag_gems.backends.errors import UnknownNameError
from flag_gems.backends.section import not_among
from flag_gems.install.errors import RequestError
from flag_gems.runtime.baseline import Baseline, plain_baseline
from flag_gems.runtime.packs import loading
from flag_gems.runtime.packs.declaration import Declaration
from flag_gems.runtime.registry import Op
from flag_gems.toolkit.packs.project import open_project


@dataclass(frozen=True)
class Subject:
    op: Op
    baseline: Baseline
    matches_strides: bool = False
    """Whether its results must have the reference's strides, as those of an ATen op must."""


def subjects(name_or_folder: str) -> list[Subject]:
    """A pack's op is tried alone, so that no other provider answers for it."""
    if Path(name_or_folder).expanduser().is_dir() or not name_or_folder.isidentifier():
        declared = loading.declarations(open_project(Path(name_or_folder).expanduser()))
        if not declared:
            raise RequestError(f"the pack in {name_or_folder} has no ops")
        return list(map(_declared, declared))
    from flag_gems.ops.baselines import BASELINES  # It loads the packs, so a project must be opened before.
    from flag_gems.ops.catalog import OPS

    if declaration := loading.DECLARATIONS.get(name_or_folder):
        return [_declared(declaration)]
    if name_or_folder not in BASELINES:
        hint = not_among(name_or_folder, [*BASELINES, *loading.DECLARATIONS]).partition(" Accepted")[0]
        advice = hint if hint.endswith("?") else "`flaggems ops` lists the ops"
        raise UnknownNameError(f"{name_or_folder!r} is neither an op nor a folder; {advice}")
    return [Subject(OPS[name_or_folder], BASELINES[name_or_folder])]


def _declared(declaration: Declaration) -> Subject:
    op = declaration.alone
    return Subject(op, plain_baseline(op), matches_strides=bool(op.aten))
