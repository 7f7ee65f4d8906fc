"""A pytest plugin for runs that get cut short: `-p tools.resuming --journal FILE`.

Tests that the journal has as finished are left out. After a sticky CUDA error every later call fails, so the
process ends: xdist replaces a worker, and otherwise the exit status asks the caller to start pytest again.
"""

import collections
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

RESTART = 75
_STARTED, _INTERRUPTED, _FAILED = "started", "interrupted", "failed"
_FINISHED, _OUTCOME = pytest.StashKey[list[str]](), pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, required=True, help="each test's outcome, a line each")


def _outcomes(journal: Path) -> dict[str, str]:
    lines = journal.read_text("utf-8").splitlines() if journal.exists() else []
    return {test: outcome for outcome, _, test in (line.partition(" ") for line in lines)}


def _note(config: pytest.Config, outcome: str, test: str) -> None:
    with config.option.journal.open("a", encoding="utf-8") as journal:
        journal.write(f"{outcome} {test}\n")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # Every worker, and each that replaces one, must collect the same.
        config.stash[_FINISHED] = config.workerinput["finished"]
    else:
        # One that only started took its process down.
        config.stash[_FINISHED] = [
            x for x, end in _outcomes(config.option.journal).items() if end != _INTERRUPTED
        ]


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["finished"] = node.config.stash[_FINISHED]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    finished = set(config.stash[_FINISHED])
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in finished])
    items[:] = [item for item in items if item.nodeid not in finished]
    if hasattr(config, "workerinput"):
        # Test functions take turns, so that a short run reaches them all.
        turns: collections.Counter[str] = collections.Counter()
        ranks = {}
        for item in items:
            turns[function := item.nodeid.partition("[")[0]] += 1
            ranks[item] = turns[function]
        items.sort(key=ranks.__getitem__)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    _note(item.config, _STARTED, item.nodeid)
    item.stash[_OUTCOME] = "passed"
    try:
        result = yield
    except KeyboardInterrupt:
        _note(item.config, _INTERRUPTED, item.nodeid)
        raise
    _note(item.config, item.stash[_OUTCOME], item.nodeid)
    if item.stash[_OUTCOME] == _FAILED and not _device_answers():
        if hasattr(item.config, "workerinput"):
            os._exit(RESTART)
        pytest.exit("the device no longer answers", RESTART)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Iterator[None]:
    report = yield
    if not report.passed and item.stash[_OUTCOME] != _FAILED:
        item.stash[_OUTCOME] = report.outcome
    if report.failed:  # A run that is stopped prints no summary.
        with item.config.option.journal.with_suffix(".failures").open("a", encoding="utf-8") as failures:
            failures.write(f"==== {item.nodeid}\n{report.longreprtext[-3000:]}\n")
    return report


def _device_answers() -> bool:
    torch = sys.modules.get("torch")
    try:
        if torch:
            torch.get_device_module().synchronize()
    except RuntimeError:
        return False
    return True


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    """The verdict covers the earlier runs too."""
    if hasattr(session.config, "workerinput"):
        return
    outcomes = _outcomes(session.config.option.journal)
    if exitstatus == pytest.ExitCode.INTERRUPTED:  # Workers are killed in the middle of a test.
        for test in outcomes.keys() - session.config.stash[_FINISHED]:
            if outcomes[test] == _STARTED:
                _note(session.config, _INTERRUPTED, test)
    elif outcomes and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        failed = {_FAILED, _STARTED} & set(outcomes.values())
        session.exitstatus = pytest.ExitCode.TESTS_FAILED if failed else pytest.ExitCode.OK
