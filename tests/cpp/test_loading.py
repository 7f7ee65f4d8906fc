"""An extension that cannot be used costs one warning, and Python dispatch carries on."""

import io
import sys
import warnings

import pytest
import torch

import flag_gems
from flag_gems.dispatch.cpp import extension
from flag_gems.toolkit import doctor
from tests.harness import Tensors, assert_accurate, exact

BUILDS = {
    "is not installed": None,
    "was built for torch 2.0.0": f"TORCH_VERSION = '2.0.0'; PLAN_FORMAT = {extension.PLAN_FORMAT}",
    "another version of flag_gems": f"TORCH_VERSION = '{torch.__version__}'; PLAN_FORMAT = 0",
    "does not load": f"TORCH_VERSION = '{torch.__version__}'; PLAN_FORMAT = {extension.PLAN_FORMAT}",
}


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts a package with this `__init__.py`, and no compiled part, in the extension's place."""
    monkeypatch.setattr(extension, "_PACKAGE", "stale_build")
    monkeypatch.setattr(extension, "_warned", set())
    for cached in ("_fault", "native"):
        monkeypatch.setattr(extension, cached, getattr(extension, cached).__wrapped__)

    def write(source):
        if source:
            (tmp_path / "stale_build").mkdir()
            (tmp_path / "stale_build/__init__.py").write_text(source)
            monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("stale_build", None)


def enable_twice_and_multiply():
    a, text = Tensors()(8, 8), io.StringIO()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        flag_gems.enable(strict=True)
        flag_gems.enable(strict=True)
    product = a @ a
    flag_gems.report(text)
    flag_gems.disable()
    assert flag_gems.stats()["mm"].triton == 1
    assert_accurate(product, torch.mm(*exact(a, a)))
    return [str(warning.message) for warning in caught], text.getvalue()


@pytest.mark.parametrize("cause", BUILDS)
def test_an_unusable_extension_warns_once_and_says_how_to_build_it(cause, install, monkeypatch):
    install(BUILDS[cause])
    monkeypatch.setenv("USE_C_EXTENSION", "1")
    (warning,), report = enable_twice_and_multiply()
    assert cause in warning and "ENABLE_CPP=1 ./setup.sh" in warning
    assert "Dispatch: Python, because" in report and cause in report
    assert doctor._dispatch().status == "warning" and cause in doctor._dispatch().detail


def test_a_value_other_than_0_or_1_is_named(install, monkeypatch):
    monkeypatch.setenv("USE_C_EXTENSION", "yes")
    (warning,), _ = enable_twice_and_multiply()
    assert "USE_C_EXTENSION is 'yes'; it must be 0 or 1" in warning


def test_the_extension_is_not_missed_unless_asked_for(install, monkeypatch):
    monkeypatch.setenv("USE_C_EXTENSION", "0")
    caught, report = enable_twice_and_multiply()
    assert not caught and "Dispatch: Python." in report
