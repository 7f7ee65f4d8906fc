import functools
import io
import logging
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.backends import active_backend
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.registry import aten_overload
from tests.harness import Tensors, interpreter_only

pytestmark = pytest.mark.filterwarnings("error")

KEYS = [
    *(f"{name}{form}" for name in ("addmm", "baddbmm", "bmm", "mm") for form in ("", ".out")),
    "rms_norm",
    "scaled_dot_product_attention",
]


@pytest.fixture(autouse=True)
def _every_size(monkeypatch, _left_as_found):
    monkeypatch.setenv("FLAGGEMS_POLICY", "triton")


def process_state():
    tables = [torch._C._dispatch_dump_table(f"aten::{key}") for key in KEYS]
    logger = logging.getLogger("flag_gems")
    return (
        tables,
        torch.compiler.config.cache_key_tag,
        list(sys.meta_path),
        logger.level,
        list(logger.handlers),
    )


def on_triton():
    """The ops that a call reaches just now."""
    x = Tensors()(4, 4)
    flag_gems.reset_stats()
    F.rms_norm(x @ x, (4,))
    return {name for name in ("mm", "rms_norm") if flag_gems.stats()[name].triton == 1}


def test_enable_registers_every_op_and_disable_restores_all():
    before = process_state()
    flag_gems.enable()
    assert set(KEYS) <= set(flag_gems.all_registered_keys())
    assert {"mm", "attention", "rms_norm", "rope"} <= set(flag_gems.all_registered_ops())
    assert on_triton() == {"mm", "rms_norm"}
    assert "flag_gems" in torch.compiler.config.cache_key_tag
    flag_gems.disable()
    assert process_state() == before
    assert on_triton() == set() == set(flag_gems.all_registered_ops())


def test_enabling_again_replaces_the_selection():
    before = process_state()
    flag_gems.enable()
    flag_gems.enable()
    flag_gems.enable(unused=["mm"])
    assert on_triton() == {"rms_norm"}
    flag_gems.only_enable(include=["mm"])
    assert on_triton() == {"mm"}
    flag_gems.disable()
    assert process_state() == before


def test_nested_blocks_and_exceptions_restore_what_was_there(tmp_path):
    flag_gems.only_enable(include=["mm"])
    before = process_state()
    with pytest.raises(KeyError), flag_gems.use_gems(record=True, path=tmp_path / "log"):
        with flag_gems.use_gems(include=["rms_norm"], exclude=["rms_norm"]):
            assert on_triton() == {"rms_norm"}
            flag_gems.disable()
            assert on_triton() == set()
        assert on_triton() == {"mm", "rms_norm"}
        raise KeyError
    assert on_triton() == {"mm"}
    assert process_state()[1:] == before[1:]


def test_blocks_may_end_in_any_order():
    before = process_state()
    first, second = flag_gems.use_gems(include=["mm"]), flag_gems.use_gems(include=["rms_norm"])
    first.__enter__(), second.__enter__(), first.__exit__()
    assert on_triton() == {"rms_norm"}
    second.__exit__()
    assert process_state() == before


def test_backward_still_works_after_disable():
    x = Tensors()(3, 8, grad=True)
    with flag_gems.use_gems():
        y = F.rms_norm(x, (8,))
    y[0, 0].backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(F.rms_norm(x, (8,))[0, 0], x)[0])


def test_a_callers_library_holds_the_registrations():
    before = process_state()
    library = torch.library.Library("aten", "IMPL")
    flag_gems.enable()
    flag_gems.enable(lib=library)
    assert on_triton() == {"mm", "rms_norm"}
    with flag_gems.use_gems(include=["mm"]):
        assert on_triton() == {"mm"}
    assert on_triton() == {"mm", "rms_norm"}
    flag_gems.disable()
    assert on_triton() == set()
    library._destroy()
    assert process_state() == before


@pytest.mark.filterwarnings("ignore:(?s).*Overriding")
def test_another_librarys_kernel_gets_what_we_decline_and_survives_us():
    library, x = torch.library.Library("aten", "IMPL"), Tensors(torch.complex64)(2, 2)
    library.impl("mm", lambda a, b: a + b, active_backend().dispatch_key)
    try:
        with flag_gems.use_gems():
            assert torch.equal(x @ x, x + x)
        assert torch.equal(x @ x, x + x)
    finally:
        library._destroy()


def test_bad_arguments_change_nothing(tmp_path, monkeypatch):
    flag_gems.only_enable(include=["mm"])
    with pytest.raises(ValueError, match="policy is 'fast'; it must be 'auto' or 'triton'"):
        flag_gems.enable(policy="fast")
    with pytest.raises(TypeError, match="pass a selection by keyword"):
        flag_gems.enable(["mm"])
    with pytest.raises(IsADirectoryError):
        flag_gems.enable(record=True, path=tmp_path)
    monkeypatch.setenv("FLAGGEMS_POLICY", "fast")
    with pytest.raises(ValueError, match="FLAGGEMS_POLICY is 'fast'"):
        flag_gems.enable()
    assert on_triton() == {"mm"}


def test_strict_raises_where_a_call_would_fall_back():
    x = Tensors(torch.complex64)(2, 2)
    with flag_gems.use_gems(strict=True), pytest.raises(flag_gems.FallbackError, match=r"mm .* complex64"):
        x @ x


def test_stats_and_report_count_both_paths():
    x, z = Tensors()(2, 2), Tensors(torch.complex64)(2, 2)
    with flag_gems.use_gems():
        x @ x, x @ x, z @ z
    record = flag_gems.stats()["mm"]
    assert (record.triton, record.native, record.reasons) == (2, 1, {"no kernel for complex64": 1})
    assert list(flag_gems.stats()) == ["mm"] and flag_gems.stats()["rope"].triton == 0
    flag_gems.report(file=(text := io.StringIO()))
    assert "mm 2 1 no kernel for complex64 (1)" in " ".join(text.getvalue().split())
    flag_gems.reset_stats()
    assert not flag_gems.stats() and record.triton == 2


@pytest.mark.parametrize(("once", "lines"), [(False, 2), (True, 1)])
def test_record_logs_each_call_or_each_op(tmp_path, once, lines):
    log = tmp_path / "new folder" / "ops.log"
    with flag_gems.use_gems(record=True, once=once, path=log):
        on_triton(), on_triton()
    with flag_gems.use_gems():
        on_triton()
    assert [log.read_text().count(f"GEMS {name}\n") for name in ("MM", "RMS_NORM")] == [lines] * 2


def test_threads_share_the_kernels():
    x, results = Tensors()(8, 8), []
    wanted = x @ x
    threads = [threading.Thread(target=lambda: results.extend(x @ x for _ in range(5))) for _ in range(4)]
    with flag_gems.use_gems():
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.testing.assert_close(results, [wanted] * 20)
    assert flag_gems.stats()["mm"].triton == 20


@interpreter_only
@pytest.mark.parametrize("prelude", ["import triton", "import os; os.environ['TRITON_INTERPRET'] = '1'"])
def test_the_interpreter_works_however_triton_was_imported_and_says_so_once(prelude):
    script = f"""{prelude}
import flag_gems, torch
flag_gems.enable(strict=True); flag_gems.disable(); flag_gems.enable(strict=True)
x = torch.ones(3, 3, dtype=torch.bfloat16)
assert torch.addmm(x, x, torch.nn.functional.rms_norm(x, (3,))).eq(4).all()
assert [flag_gems.stats()[op].triton for op in ("addmm", "rms_norm", "eq", "all")] == [1] * 4
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    (notice,) = finished.stderr.splitlines()
    assert "not for speed" in notice


def test_enabling_makes_no_kernel_and_imports_neither_dynamo_nor_transformers():
    script = """
import sys, flag_gems
flag_gems.enable(policy="triton")
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.triton_adapter import source
assert not current_engine().cache and not source._kernels
assert not {"torch._dynamo", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_overload_is_patched_twice_or_without_its_gradient():
    overloads = [overload for op in OPS.values() for overload in op.aten]
    assert len(overloads) == len(set(overloads))
    for name in set(overloads) - {x for op in OPS.values() if op.is_composite for x in op.aten}:
        overload = aten_overload(name)
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
        assert (has("CPU") or not has("CompositeImplicitAutograd")) and not overload.is_view, name
