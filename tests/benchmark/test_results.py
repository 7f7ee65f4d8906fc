import dataclasses
import json
from pathlib import Path

import pytest

from benchmark import compare, report
from benchmark.run_file import OURS, RESULTS, read_run, write_run

SAMPLE = Path(__file__).parents[1] / "samples/benchmark-run-v1.json"


def changed(tmp_path, factors, **fields):
    """A copy of the sample in which our time for the first rows is multiplied."""
    run = dataclasses.replace(read_run(SAMPLE), **fields)
    run.rows = run.rows[: len(factors)]
    for row, factor in zip(run.rows, factors, strict=True):
        row.seconds[OURS] *= factor
    write_run(run, tmp_path / "new.json")
    return str(tmp_path / "new.json")


def test_the_page_shows_what_is_in_the_results_folder():
    page = report.PAGE.read_text(encoding="utf-8")
    text, _ = report.results([read_run(path) for path in sorted(RESULTS.glob("*.json"))])
    assert report.updated(page, text) == page, "run python -m benchmark.report"


def test_version_1_becomes_tables_and_plots(tmp_path):
    report.main([str(SAMPLE), "--page", str(tmp_path / "page.md")])
    page = (tmp_path / "page.md").read_text(encoding="utf-8")
    for line in (
        "| 2000-01-01T00:00:00Z | 0123456789ab | nvidia-cuda133 | x86_64, 2 cores "
        "| torch 2.11.0, triton 3.6.0 | copy 1,000 GB/s, bfloat16 100 TFLOP/s |",
        "| mm | bfloat16 | 2 | 1 | 25% | 0.50x | 1.00x | 3.00x (1 of 2) |",
        "| rms_norm |  | 0 |  | not measured | not measured | not measured |  |",
        "| mm | large | bfloat16 | 2,000.0 | 50 TFLOP/s | 50% | 2.00x |  |",
        "| mm | few rows | bfloat16 | 1,000.0 | 125 GB/s | 12% | 0.50x | 3.00x |",
        "| Llama-3.2-1B | 4 x 4096 tokens | bfloat16 | flag_gems | 8,192 | 2.00x |  | 1.0 GiB |",
        "| attention | bfloat16 | length 4096 | length 40960 | 80.00x | 90.00x | 10.00x | 20.00x |",
        "![Speed ratios](performance/made-up-chip-mm.svg)",
    ):
        assert line in page.splitlines()
    assert "few rows, bfloat16" in (tmp_path / "performance/made-up-chip-mm.svg").read_text(encoding="utf-8")


def test_each_case_comes_from_its_newest_run_even_if_that_was_slower(tmp_path):
    later = read_run(Path(changed(tmp_path, [4], date="2001-01-01T00:00:00Z")))
    text, _ = report.results([later, read_run(SAMPLE)])
    assert "| mm | large | bfloat16 | 8,000.0 |" in text and "| mm | few rows | bfloat16 | 1,000.0 |" in text


def test_a_label_stays_text(tmp_path):
    (tmp_path / "run.json").write_text(SAMPLE.read_text().replace("large", r"<b>a|b</b>\n$\\x$ _c_ [d](e)"))
    report.main([str(tmp_path / "run.json"), "--page", str(tmp_path / "page.md")])
    escaped = r"| mm | \<b\>a\|b\</b\> \$\\x\$ \_c_ \[d\](e) | bfloat16 |"
    assert escaped in (tmp_path / "page.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("factors", "status", "verdicts"),
    [([1.02, 1.15], 0, []), ([1.05, 1], 1, ["slower"]), ([0.5, 1.25], 1, ["faster", "slower"])],
)
def test_comparing_fails_only_on_a_loss_beyond_the_cases_noise(factors, status, verdicts, tmp_path, capsys):
    assert compare.main([str(SAMPLE), changed(tmp_path, factors)]) == status
    out = capsys.readouterr().out
    assert [word for word in out.split() if word in ("faster", "slower")] == verdicts
    assert "Cases in only one of the runs: 3." in out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not JSON"),
        (json.dumps({"benchmarks": []}), "format: is required"),
        (SAMPLE.read_text().replace('"flag_gems": 0.002', '"flag_gems": 0'), "row 1: seconds"),
        (SAMPLE.read_text().replace('"chip"', '"chips"'), "chips"),
    ],
)
def test_a_file_that_is_not_a_run_is_named(text, cause, tmp_path, capsys):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        compare.main([str(SAMPLE), str(tmp_path / "bad.json")])
    message = capsys.readouterr().err
    assert "bad.json" in message and cause in message
