"""The options of `pytest benchmark`, and the fixtures that keep results."""

import gc
import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import pytest
import torch
from rich.console import Console
from rich.table import Table

from benchmark.bench import Bench, Samples
from benchmark.run_file import OURS, Row
from benchmark.session import Session
from benchmark.step_tables import speedup_table, time_table
from benchmark.tables import Cells, case_table
from flag_gems.ops.baselines import BASELINES
from flag_gems.toolkit.measure.work import dtype_of

_SESSION = pytest.StashKey[Session]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("flag_gems", "flag_gems benchmarks").addoption
    add("--op", action="append", metavar="NAME", help="only this op and its backward; may be repeated")
    add("--dtype", action="append", choices=("bfloat16", "float16", "float32"), help="may be repeated")
    add("--shapes", metavar="FILE", help="time these calls, as recorded under FLAGGEMS_RECORD_SHAPES=FILE")
    add("--size", choices=("tiny", "quick", "full"), default="quick", help="which shapes (default: quick)")
    add("--clock", choices=("device", "host"), default="device", help="which time (default: device)")
    add(
        "--compile", choices=("yes", "no"), help="time torch.compile and FlexAttention (default: on a device)"
    )
    add("--job", action="append", metavar="NAME", help="only this job's steps; may be repeated")
    add("--side", action="append", metavar="NAME", help="whose steps, beside stock and ours; may be repeated")
    add("--warm", choices=("yes", "no"), default="yes", help="compile the steps in parallel first (default)")
    add("--profile", metavar="FOLDER", help="for each job and side, write a step's heaviest kernels here")
    add("--results", metavar="PATH", help="a new file, or a folder for one (default: benchmark/results/)")
    add("--commit", metavar="ID", help="the commit to name in the results, for a copy with no .git")


def _session(config: pytest.Config) -> Session:
    if _SESSION not in config.stash:
        if getattr(config.option, "numprocesses", None) or hasattr(config, "workerinput"):
            raise pytest.UsageError("benchmarks that share a device spoil each other; leave out -n")
        config.stash[_SESSION] = Session(config.option)
    return config.stash[_SESSION]


def pytest_sessionstart(session: pytest.Session) -> None:
    _session(session.config)  # Here a bad option costs one line; during collection, a traceback a file.


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not {"workload", "growing_op", "bench_dtype", "job_name"} & set(metafunc.fixturenames):
        return
    session = _session(metafunc.config)
    if "workload" in metafunc.fixturenames:
        ids = [f"{w.op.name}-{w.case.label}-{str(dtype_of(w))[6:]}" for w in session.workloads]
        metafunc.parametrize("workload", session.workloads, ids=[name.replace(" ", "_") for name in ids])
    if "growing_op" in metafunc.fixturenames:
        ops = [op for op in session.ops if BASELINES[op.name].at_length]
        metafunc.parametrize("growing_op", ops, ids=lambda op: op.name)
    if "job_name" in metafunc.fixturenames:
        metafunc.parametrize("job_name", session.jobs)
    if "bench_dtype" in metafunc.fixturenames:
        metafunc.parametrize("bench_dtype", session.dtypes, ids=lambda dtype: str(dtype)[6:])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """An option that narrows the run leaves out the suites that it does not apply to."""
    options = config.option
    only_ops = options.shapes or options.clock == "host" or options.size == "tiny"
    only_steps = options.job or options.side
    unwanted = {
        "test_ops.py": only_steps,
        "test_growth.py": only_ops or only_steps,
        "test_training.py": only_ops or options.op,
        "test_host_time.py": options.shapes or options.op or only_steps,
    }
    ours = [item for item in items if "keep" in getattr(item, "fixturenames", ())]
    left_out = [item for item in items if unwanted.get(item.path.name)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    for item in ours:
        item.add_marker(pytest.mark.benchmark(group=item.path.stem.removeprefix("test_"), timer=_read_replay))


# pytest-benchmark times one callable on the host, but samples here come from device events, with the sides
# interleaved. So it is handed our samples through a timer that advances by each in turn.
_replayed = [0.0]


def _read_replay() -> float:
    return _replayed[0]


@pytest.fixture(scope="session")
def bench_session(request: pytest.FixtureRequest) -> Session:
    return _session(request.config)


@pytest.fixture
def bench(request: pytest.FixtureRequest) -> Iterator[Bench]:
    bench = _session(request.config).bench
    yield bench
    if not bench.interpreted:
        gc.collect()
        bench.module.empty_cache()


@pytest.fixture
def keep(request: pytest.FixtureRequest, benchmark: Any) -> Callable[[Row, Samples | None], None]:
    """Saves a row. Given samples, it also shows ours to pytest-benchmark, which takes one set a test."""
    session = _session(request.config)
    benchmark.disabled |= session.self_test

    def keep_row(row: Row, samples: Samples | None) -> None:
        session.keep(row)
        if samples is None:
            return
        remaining = itertools.cycle(samples[OURS])

        def advance() -> None:
            _replayed[0] += next(remaining)

        benchmark.extra_info.update(asdict(row), speedups=row.speedups, rate=row.rate)
        benchmark.params = None  # Specs and dtypes are not JSON; `extra_info` names the case.
        benchmark.pedantic(advance, rounds=len(samples[OURS]))

    return keep_row


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    try:
        return (yield)
    except torch.OutOfMemoryError:
        pass
    # Outside the handler, so that no traceback keeps the case's tensors alive.
    pytest.skip("the device has too little memory for this case")


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    session = config.stash.get(_SESSION, None)
    if session is None or not session.run.rows:
        return
    rows, write = session.run.rows, terminalreporter.write_line
    terminalreporter.section("flag_gems")
    for name, reason in sorted({pair for row in rows for pair in row.absent.items()}):
        write(f"{name} was left out of some cases: {reason}")
    if session.self_test:
        write(f"Self-test of {len(rows)} cases. The interpreter's timings are not speed, so none is kept.")
        return
    if cases := [row for row in rows if row.suite != "training"]:
        write(_aligned(case_table(cases)))
    if any(row.suite == "training" for row in rows):
        write(_aligned(time_table([session.run])))
        write(_aligned(speedup_table([session.run])))
    write(f"Saved in {session.path}")


def _aligned(cells: Cells) -> str:
    headings, *lines = cells
    table = Table(*headings, box=None, pad_edge=False)
    for line in lines:
        table.add_row(*line)
    console = Console(width=220, markup=False, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
