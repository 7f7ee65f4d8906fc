import contextlib
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def step_timer(request, bench_session):
    from benchmark.jobs import JOBS
    from benchmark.step_timing import StepTimer

    session, options = bench_session, bench_session.options
    selected = [x.callspec.params["job_name"] for x in request.session.items if x.path == request.path]
    jobs = {name: JOBS[name].tiny() if session.device.type == "cpu" else JOBS[name] for name in selected}
    profiles = options.profile and Path(options.profile)
    with contextlib.closing(StepTimer(jobs, session.sides, session.self_test, profiles)) as timer:
        if options.warm == "yes" and session.device.type != "cpu":
            for dtype in session.dtypes:
                timer.warm(dtype)
        yield timer


def test_training_step(job_name, bench_dtype, step_timer, keep):
    try:
        keep(*step_timer.time(job_name, bench_dtype))
    except ModuleNotFoundError as error:
        if error.name != "peft":
            raise
        pytest.skip("peft is not installed")
