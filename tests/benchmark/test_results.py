import dataclasses
import json
from pathlib import Path

import pytest

from benchmark import compare, report
from benchmark.run_file import OURS, RESULTS, STOCK, Row, read_run, write_run

SAMPLE = Path(__file__).parents[1] / "samples/benchmark-run-v1.json"


def changed(tmp_path, factors, **fields):
    """A copy of the sample in which our time for the first rows is multiplied."""
    run = dataclasses.replace(read_run(SAMPLE), **fields)
    run.rows = run.rows[: len(factors)]
    for row, factor in zip(run.rows, factors, strict=True):
        row.seconds[OURS] *= factor
    write_run(run, tmp_path / "new.json")
    return str(tmp_path / "new.json")


def test_the_pages_show_what_is_in_the_results_folder():
    runs = [read_run(path) for path in sorted(RESULTS.glob("*.json"))]
    made = report.results(runs)
    wanted = {report.PAGE.parent / path: text for path, text in made.pages.items()}
    wanted |= {
        x: report.updated(x, text)
        for x, text in ((report.PAGE, made.text), (report.README, report.headline(runs)))
    }
    for path, text in wanted.items():
        assert path.read_text(encoding="utf-8") == text, "run python -m benchmark.report"
    assert {f"performance/{x.name}" for x in report.PAGE.with_suffix("").iterdir()} == {
        *made.pages,
        *made.plots,
    }


def test_no_published_case_claims_far_more_than_the_chip_can_do():
    rows = [row for path in RESULTS.glob("*.json") for row in read_run(path).rows if row.of_ceiling]
    assert rows and [row.key for row in rows if row.of_ceiling > 1.2] == []


def written(folder):
    return "".join(path.read_text(encoding="utf-8") for path in folder.rglob("*.md"))


def test_version_1_becomes_tables_and_plots(tmp_path):
    report.main([str(SAMPLE), "--page", str(tmp_path / "page.md")])
    for line in (
        "Commit 0123456789ab ran on 2000-01-01 (nvidia-cuda133; x86_64, 2 cores) with torch 2.11.0, "
        "triton 3.6.0. Its ceilings: copy 1,000 GB/s, bfloat16 100 TFLOP/s.",
        "| mm | bfloat16 | 2 | 25% | 1.00x | 0.50x | Rival | 3.00x (1 of 2) |",
        "| mm | large | bfloat16 | 2,000.0 | 50 TFLOP/s | 50% | 2.00x |  |",
        "| mm | few rows | bfloat16 | 1,000.0 | 125 GB/s | 12% | 0.50x | 3.00x |",
        "| Llama-3.2-1B | 4 x 4096 tokens | 2.00x | 50% |",
        "| attention | bfloat16 | length 4096 | length 40960 | 80.00x | 90.00x | 10.00x | 20.00x |",
        "![Speed ratios: mm](performance/made-up-chip-mm.svg)",
    ):
        assert line in written(tmp_path).splitlines()
    assert "few rows" in (tmp_path / "performance/made-up-chip-mm.svg").read_text(encoding="utf-8")


def test_each_case_comes_from_its_newest_run_even_if_that_was_slower(tmp_path):
    later = read_run(Path(changed(tmp_path, [4], date="2001-01-01T00:00:00Z")))
    (text,) = report.results([later, read_run(SAMPLE)]).pages.values()
    assert "| mm | large | bfloat16 | 8,000.0 |" in text and "| mm | few rows | bfloat16 | 1,000.0 |" in text


def steps(date, note, **jobs):
    rows = [Row("training", job, "1 x 8", "bfloat16", "wall", seconds, {}) for job, seconds in jobs.items()]
    return dataclasses.replace(read_run(SAMPLE), date=date, commit=date, notes=[note], rows=rows)


def test_a_later_run_of_some_jobs_and_sides_replaces_only_those():
    three = {STOCK: 6, OURS: 2, "Liger": 4}
    runs = [
        steps("2000", "Superseded.", a=three),
        steps("2001", "Still shown.", a=three, b=three),
        steps("2002", "New.", a={STOCK: 5, OURS: 1, f"{OURS}, other": 0.5}),
    ]
    assert report.headline(runs).splitlines()[5:8] == [
        "| a | 1 x 8 | 5.00x | 2.00x† |  |",
        "| a, other | 1 x 8 | 10.00x |  |  |",
        "| b | 1 x 8 | 3.00x | 2.00x |  |",
    ]
    text = report.results(runs).text
    assert "- Still shown." in text and "- New." in text and "Superseded" not in text


def test_a_case_that_has_no_fair_rival_is_reported_and_compared(tmp_path):
    run = read_run(SAMPLE)
    for row in run.rows[:4]:
        del row.seconds[STOCK]
    write_run(run, tmp_path / "run.json")
    assert (
        "| mm | bfloat16 | 2 | 25% |  |  | Rival |" in report.results([read_run(tmp_path / "run.json")]).text
    )
    assert compare.main([str(SAMPLE), str(tmp_path / "run.json")]) == 0


def test_a_label_stays_text(tmp_path):
    (tmp_path / "run.json").write_text(SAMPLE.read_text().replace("large", r"<b>a|b</b>\n$\\x$ _c_ [d](e)"))
    report.main([str(tmp_path / "run.json"), "--page", str(tmp_path / "page.md")])
    escaped = r"| mm | \<b\>a\|b\</b\> \$\\x\$ \_c_ \[d\](e) | bfloat16 |"
    assert escaped in written(tmp_path)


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
