"""Runs code with every op enabled, and has PyTorch check each call that we compute."""

import contextlib
import os
from unittest import mock

import flag_gems
from flag_gems.runtime.engine import current_engine, using_engine
from flag_gems.toolkit.crosscheck import CheckingEngine
from tests.harness import running_as


@contextlib.contextmanager
def checked_against_pytorch(form=None, **options):
    """Fails unless something ran on Triton, nothing fell back, and values, dtypes and strides agreed."""
    checked = []
    in_python = mock.patch.dict(os.environ, USE_C_EXTENSION="0")  # What C++ replays is not checked.
    with (
        in_python,
        running_as(form, **{"ops": None} | options) as ran,
        using_engine(CheckingEngine(current_engine(), checked.append)),
    ):
        yield ran
    assert checked and any(record.triton for record in flag_gems.stats().values())
    faults = [str(each) for each in checked if each.fault]
    assert not faults, faults
