"""`stats()` as a table for people."""

from typing import IO

from rich.console import Console
from rich.table import Column, Table

from flag_gems.backends import Target, active_backend, device_module, device_target
from flag_gems.dispatch import unregistering
from flag_gems.dispatch.cpp import extension, layer
from flag_gems.fusion import account
from flag_gems.fusion.replay import state as replay
from flag_gems.fusion.unpadding import state as unpadding
from flag_gems.runtime import tuning
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.packs.discovery import found_packs
from flag_gems.runtime.policy import NOT_MEASURED, WIDE_MARGIN
from flag_gems.runtime.stats import counter, stats, turned_off
from flag_gems.runtime.tuning import ClassKey, same_stack


def report(file: IO[str] | None = None) -> None:
    """Prints what was fused, how many calls of each op ran on Triton, and why the others did not."""
    backend = active_backend()
    table = Table("op", box=None)
    table.add_column("Triton", justify="right")
    table.add_column("PyTorch", justify="right")
    table.add_column("why PyTorch")
    if packs := found_packs():
        table.add_column("served by")
    for name, record in stats().items():
        reasons = "\n".join(f"{reason} ({count})" for reason, count in record.reasons.items())
        table.add_row(
            name, str(record.triton), str(record.native), reasons, *([_served(name)] if packs else [])
        )
    console = Console(file=file, markup=False, highlight=False)
    console.print(
        f"flag_gems on {backend.name}" + (" (for checking, not speed)" if backend.interpreted else "")
    )
    for part in _model_tables():
        console.print(part)
    for feature, cause in turned_off.items():
        console.print(f"Turned off: {feature}, because {cause}.", soft_wrap=True)
    console.print(f"Dispatch: {extension.layer_name(layer.is_active())}", soft_wrap=True)
    if packs:
        names = (f"{each.name} (skipped)" if each.problem else each.name for each in packs)
        console.print(f"Packs, best first: {', '.join(names)}.", soft_wrap=True)
    console.print(table if table.rows else "No calls yet.")
    if idle := unregistering.watch and ", ".join(sorted(unregistering.watch.unregistered)):
        console.print(
            f"These kept falling back, so they are unregistered and no longer counted: {idle}.",
            soft_wrap=True,
        )
    if not backend.interpreted:
        target = device_target(backend, device_module(backend).current_device())
        console.print(_tuning_note(target), soft_wrap=True)


def _model_tables() -> list[Table]:
    summary = account.summary()
    fusions = Table("fusion", Column("sites fused", justify="right"), "why not", box=None)
    for description, counts in summary.sites.items():
        reasons = "\n".join(
            f"{reason} ({count}, such as {summary.examples[description, reason]})"
            for reason, count in counts.items()
            if reason
        )
        fusions.add_row(description, f"{counts[None]} of {counts.total()}", reasons)
    layers = Table("not captured whole", Column("layers", justify="right"), "why", box=None)
    for (kind, reason), count in summary.uncaptured.items():
        example = summary.examples[kind, reason]
        layers.add_row(kind, str(count), f"{reason} (such as {example})" if example else reason)
    replays = Table("replay", Column("calls", justify="right"), "outcome", box=None)
    for (kind, outcome), count in sorted(replay.outcomes.items()):
        replays.add_row(kind, str(count), outcome)
    padding = Table(
        "padding", Column("batches", justify="right"), Column("rows", justify="right"), "", box=None
    )
    for (kind, outcome), tally in sorted(unpadding.outcomes.items()):
        if share := tally.share:
            verdict = outcome if outcome == unpadding.SKIPPED else f"not skipped: {outcome}"
            padding.add_row(kind, str(tally.batches), f"{share:.0%}", verdict)
    return [table for table in (fusions, layers, padding, replays) if table.rows]


def _served(name: str) -> str:
    counts = counter(name)
    declined = (f"not {provider}: {reason}" for provider, reason in sorted(counts.passed_over))
    return "\n".join([", ".join(sorted(counts.providers)), *declined]).strip()


def _tuning_note(target: Target) -> str:
    chip = f"{target.device_name} with Triton {tuning.base_triton()}"
    classes: dict[ClassKey, bool] = {}
    evidence = current_engine().evidence
    for table in evidence.tables(target):
        for op, entries in table.ops.items():
            for name, entry in entries.items():
                classes[op, name] = classes.get((op, name)) or same_stack(table, entry)
    current = sum(classes.values())
    sentences = [
        f"Shape classes tuned for {chip}: {current}." if classes else f"There is no tuning table for {chip}."
    ]
    if current < len(classes):
        sentences.append(
            f"Tuned before an upgrade, and so giving only their tiles: {len(classes) - current}."
        )
    if shipped := evidence.shipped(target):
        sentences.append(f"Speedups of {WIDE_MARGIN} or more on {shipped.chip} count as measured here.")
    if target.needs_evidence:
        sentences.append(f'A call that is "{NOT_MEASURED}" stays with PyTorch until ours is measured ahead.')
    how = "`flag_gems.enable(tune=True)` or `flaggems run --tune` measures this script's calls"
    return " ".join([*sentences, f"{how}, and `flaggems tune` those of common models."])
