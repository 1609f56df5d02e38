"""Trackers, with their real clients on local folders."""

import json
import sys
from contextlib import chdir
from pathlib import Path

import own
import pytest
from running import Result, command

import leanloop
from leanloop import trackers
from leanloop.run import loggers

PARTS = [f"memory/{part}_bytes" for part in ("main", "workers", "shared", "held")]


def lines(trouble="null"):
    return f"+logger.lines={{_target_:own.Lines,trouble:{trouble}}}"


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    content, records, start, message = file.read_bytes(), [], 7, b""
    while start + 7 <= len(content):  # LevelDB's log format, in blocks of 32 KiB
        if (left := -start % 2**15) < 7:
            start += left
        size, kind = int.from_bytes(content[start + 4 : start + 6], "little"), content[start + 6]
        message += content[start + 7 : start + 7 + size]
        start += 7 + size
        if kind in (1, 4):
            records.append(Record.FromString(message))
            message = b""
    return records


@pytest.mark.slow
def test_all_three_follow_one_run_through_a_resume(tmp_path, monkeypatch):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("HOME", str(tmp_path))
    words = own.settings("logger=[tensorboard,mlflow,wandb]", "+tags=[a]", "trainer.stop_after=4")
    words += ["logger.mlflow.tracking_uri=sqlite:///my.db"]
    secrets = ["+hub.token=hunter2", "+table='db://me:hunter2@host/x'"]
    first = command("train", "run", *words, *secrets, status=75)
    with chdir("run"):  # where the relative address means another file
        again = ["resume=.", "trainer.stop_after=null", "loader.num_workers=1", *secrets]
        run = Result(tmp_path / "run", command("train", ".", *again).output)
    warnings = [line for line in (first.output + run.output).splitlines() if "Warning" in line]
    assert all("slow to start" in line for line in warnings)  # as it may be on a loaded machine
    assert run.weights == command("train", "untracked", *own.settings()).weights
    rows = [row for row in run.rows("metrics.jsonl") if row["split"] == "train"]
    losses = pytest.approx({row["step"]: row["loss"] for row in rows})
    assert len(rows) == 6

    board = EventAccumulator("run/tensorboard").Reload()
    assert {event.step: event.value for event in board.Scalars("train/loss")} == losses
    assert {*PARTS, "val/accuracy"} <= set(board.Tags()["scalars"])
    assert b"optimizer.lr" in board.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]

    client = MlflowClient(f"sqlite:///{tmp_path}/my.db")
    (tracked,) = client.search_runs([client.get_experiment_by_name("leanloop").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "train/loss")
    assert {metric.step: metric.value for metric in history} == losses
    assert tracked.info.status == "FINISHED" and set(PARTS) <= set(tracked.data.metrics)
    assert (tracked.data.params["tags"], tracked.data.params["seed"]) == ("['a']", "0")
    assert tracked.data.tags["resumed.loader.num_workers"] == "1"
    assert tracked.data.params["table"] == "db://***@host/x" and "hunter2" not in str(tracked.data)

    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    records = [record for file in files for record in wandb_records(file)]
    logged = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
    ]
    assert {n["global_step"]: n["train/loss"] for n in logged if "train/loss" in n} == losses
    assert any(set(PARTS) <= set(row) for row in logged)
    assert any("optimizer.lr" in str(record.config) for record in records)


@pytest.mark.slow
@pytest.mark.parametrize(("trouble", "steps"), [("twice", {1, 4, 5, 6}), ("start", None)])
def test_a_failing_logger_is_named_once_and_stops_nothing(trouble, steps):
    run = command("train", "run", *own.settings(lines(trouble)))
    assert run.output.count("logger.lines failed") == 1 and "no server" in run.output
    assert run.summary["status"] == "finished"
    assert not steps or {row["step"] for row in run.rows("lines.jsonl")} == steps


@pytest.mark.slow
def test_a_logger_that_hangs_is_left_behind(monkeypatch, capsys):
    monkeypatch.setattr(loggers, "PATIENCE_SECONDS", 0.5)
    result = leanloop.train(leanloop.load_config(*own.settings(lines("hang"))))
    assert result.summary["status"] == "finished"
    assert "logger.lines has not sent everything" in capsys.readouterr().out


@pytest.mark.slow
def test_a_missing_extra_is_named_before_the_run_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.delitem(sys.modules, "leanloop.trackers.wandb", raising=False)
    monkeypatch.delattr(trackers, "wandb", raising=False)
    with pytest.raises(ValueError, match="pip install wandb"):
        leanloop.train(leanloop.load_config(*own.settings("logger=wandb", "run_dir=run")))
    assert not (tmp_path / "run/config.yaml").exists()
