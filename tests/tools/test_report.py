import json
import re
import shutil

import matplotlib
import pytest
from verbs import command, train

from leanloop.run import report


def text_of(page):
    return " ".join(re.sub("<.*?>", "", page).split())


def test_the_page_is_self_contained_and_opens_with_its_verdict(reference):
    page, summary = (reference.folder / "report.html").read_text(), reference.summary
    assert re.findall(r"<h2>(\w+)", page) == ["Learning", "Memory", "Throughput", "Settings"]
    assert text_of(page[page.index("</h1>") :]).startswith(
        f"finished after 12 steps, with accuracy {summary['val_accuracy']:.4g} on val (step "
        f"{summary['best_step']}) and {summary['test_accuracy']:.4g} on test. Memory peaked at"
    )
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}


def test_a_killed_runs_leak_is_found_from_its_log(reference, tmp_path):
    run = shutil.copytree(reference.folder, tmp_path / "<script>")
    (run / "summary.json").unlink()
    row = next(row for row in reference.rows("memory.jsonl") if row["stage"] == "train")
    with (run / "memory.jsonl").open("a") as log:
        for _ in range(60):
            row["time"] += 10
            row["held_bytes"] += 2**23
            row["workers"]["held_bytes"] += 2**23
            log.write(json.dumps(row) + "\n")
        log.write('{"stage": "tra')
    command("report", run)
    page = (run / "report.html").read_text()
    assert "killed" in page
    assert re.findall(r"<h2>(\w+)", page)[0] == "Findings"
    assert "private memory grows by 48 MiB a minute" in page
    assert "<script>" not in page


@pytest.mark.slow
def test_an_evaluation_is_marked_once_the_run_has_better_weights(photos):
    run = train(
        photos, "run", "trainer.epochs=3", "task.metric=loss", "trainer.stop_after=7", status=75
    )
    command("evaluate", "scores", "checkpoint=run")
    assert "<h2>Evaluation</h2>" in (run.folder / "report.html").read_text()
    command("train", "run", "resume=run", "trainer.report=true")
    assert run.summary["best_step"] > 6
    assert "<h2>Evaluation of older weights</h2>" in (run.folder / "report.html").read_text()


def test_a_long_log_is_thinned_and_keeps_its_peak_and_its_end(reference, tmp_path):
    row = next(row for row in reference.rows("memory.jsonl") if row["stage"] == "train")
    rows = (row | {"step": n, "peak_bytes": 2**40 if n == 4001 else 1} for n in range(9001))
    (tmp_path / "log").write_text("".join(json.dumps(each) + "\n" for each in rows))
    kept = list(report.thinned(tmp_path / "log", "stage"))
    assert len(kept) <= report.MOST_ROWS
    assert (kept[-1]["step"], [each["peak_bytes"] for each in kept].count(2**40)) == (9000, 1)


def test_a_folder_without_a_run_is_refused():
    assert "memory.jsonl" in command("report", ".", status=2).output


def test_drawing_leaves_the_callers_plot_style_alone(reference):
    with matplotlib.rc_context({"font.size": 20}):
        assert report.memory_plot(reference.rows("memory.jsonl")).startswith(b"\x89PNG")
        assert matplotlib.rcParams["font.size"] == 20


def without_each_field(row):
    for key, value in row.items():
        yield {name: each for name, each in row.items() if name != key}
        if isinstance(value, dict):
            yield from (row | {key: inner} for inner in without_each_field(value))


@pytest.mark.parametrize("is_killed", [False, True])
def test_rows_that_lack_a_field_do_not_stop_the_report(reference, tmp_path, is_killed):
    run = shutil.copytree(reference.folder, tmp_path / "run")
    if is_killed:
        (run / "summary.json").unlink()
    sizes = ("allocated_bytes", "reserved_bytes", "peak_bytes", "limit_bytes")
    finding = {"kind": "growth", "message": "It grows.", "culprit": None}
    more = {"device": dict.fromkeys(sizes, 1), "findings": [finding], "stage": "train"}
    last = reference.rows("memory.jsonl")[-1] | more
    added = {
        "memory.jsonl": [
            *without_each_field(last),
            *(last | {"findings": [each]} for each in without_each_field(finding)),
        ],
        "metrics.jsonl": [
            x for row in reference.rows("metrics.jsonl") for x in without_each_field(row)
        ],
    }
    for name, rows in added.items():
        with (run / name).open("a") as log:
            log.writelines(json.dumps(row) + "\n" for row in rows)
    assert command("report", run).output.count("lack a field") == 2
    assert "<h2>Memory" in (run / "report.html").read_text()
