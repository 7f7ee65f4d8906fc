import json

import pytest
import torch

from flag_gems.cli.main import main
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec
from tests.toolkit.audit.flawed_kernels import copy


@pytest.fixture
def audit(capsys):
    """Audits a newly declared op, whose one case has the given flaw."""

    def planner(ctx, x, flaw):
        require(flaw != "declines", "not this shape")
        out = ctx.empty(x.shape, x.dtype)
        ctx.launch(copy, 4, x=x, out=out, size=4096, opaque_size=4096 if flaw else None, BLOCK=1024)
        return out

    def run(flaw, *options):
        def cases(dtype):
            return [Case("vector", (TensorSpec.dense((4096,), dtype), flaw))]

        declare("newcomer", reference=torch.clone, cases=cases)(planner)
        status = main(["audit", "--target=sm_90", "--op=newcomer", "--dtype=float32", "--jobs=1", *options])
        return status, capsys.readouterr().out

    yield run
    del OPS["newcomer"]


def test_an_op_joins_the_audit_by_declaring_its_cases(audit):
    status, output = audit(None, "--json")
    report = json.loads(output)
    assert (status, report["format"], report["ok"]) == (0, 1, True)
    first = report["kernels"][0]
    assert (first["name"], first["constants"], first["code"]["loads"]) == (
        "copy",
        {"BLOCK": 1024},
        {"128": 2},
    )
    assert first["calls"][0] == {
        "op": "newcomer",
        "dtype": "float32",
        "case": "vector",
        "moved_bytes": 32768,
        "least_bytes": 32768,
    }


def test_a_finding_is_named_and_fails_the_command(audit):
    status, output = audit("narrow", "--sample=1")
    assert status == 1
    assert "copy in newcomer float32 vector: width: " in output
    assert "2 findings in 1 kernel " in output


def test_a_declined_case_fails_the_command(audit):
    status, output = audit("declines")
    assert status == 1
    assert "newcomer float32 vector: declined: not this shape" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target=sm90"], "sm_90"),
        (["--target=interpreter"], "no compiler for interpreter"),
        (["--target=sm_90", "--op=rmsnorm"], "rms_norm"),
        (["--target=sm_75", "--dtype=bfloat16"], "sm_75 has no bfloat16"),
    ],
)
def test_a_bad_request_names_what_is_wrong(options, message, capsys):
    assert main(["audit", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--jobs=0", "--sample=-1", "--jobs=two"])
def test_counts_must_be_positive(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["audit", "--target=sm_90", option])
    assert "a whole number above 0" in capsys.readouterr().err


def test_a_cache_that_cannot_hold_ascends_venv_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(tmp_path / "file"))
    assert main(["audit", "--target=ascend910b"]) == 2
    assert "set FLAGGEMS_CACHE_DIR" in capsys.readouterr().err
