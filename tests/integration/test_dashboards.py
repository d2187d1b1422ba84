"""The JSON's monitors, offline, over a run that is resumed once."""

import csv
import json
import os
import struct
import zipfile
from contextlib import ExitStack, suppress
from importlib.util import find_spec

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mattekd import MattekdError
from mattekd.training import command
from mattekd.training.reporting.dashboards import open_dashboards
from mattekd.training.reporting.logs import Logs
from tests.support.processes import Ranks, metrics, tiny_flags, with_job

INSTALLED = {"wandb": bool(find_spec("wandb")), "comet": bool(find_spec("comet_ml"))}
SECRET = "a-key-that-no-log-may-hold"


def needs(name):
    return pytest.mark.skipif(not INSTALLED[name], reason=f"needs the extra {name}")


def offline(run):
    nowhere = os.environ["MATTEKD_DOWNLOAD_MIRROR"]
    return {
        "HOME": run,
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": nowhere,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB__DISABLE_STATS": "true",
        "WANDB__DISABLE_MACHINE_INFO": "true",
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": nowhere,
        "WANDB_RUN_ID": None,
        "WANDB_DIR": None,
        "COMET_URL_OVERRIDE": nowhere,
        "COMET_ERROR_TRACKING_ENABLE": "false",
        "COMET_AUTO_LOG_ENV_DETAILS": "false",  # It would ask a cloud's metadata service.
        "COMET_OFFLINE_DIRECTORY": run / "comet",
    }


@pytest.fixture(scope="module")
def run(data, teacher, tmp_path_factory):
    run = tmp_path_factory.mktemp("dashboards")
    files = {"enabled": True, "output_path": str(run / "boards")}
    config = {
        "csv_monitor": files | {"job_name": "csv"},
        "tensorboard": files | {"job_name": "events"},
        "wandb": {"enabled": INSTALLED["wandb"], "project": "matting"},
        "comet": {"enabled": INSTALLED["comet"], "online": False, "api_key": SECRET},
    }
    settings = {"model_variant": "tiny", "passes": "matting", "resume": "auto"}
    settings |= {"distill": True, "teacher_checkpoint": teacher, "disable_validation": False}
    for steps in (1, 2):
        flags = tiny_flags(data, run, config, max_steps=steps, **settings)
        output = Ranks(command.main, flags, environment=lambda rank: offline(run)).succeed()
        assert "failed" not in output
        assert SECRET not in output
    return run


@pytest.fixture(scope="module")
def logged(run):
    """The run's own log, by step and tag."""
    values = {(row["step"], k): v for row in metrics(run) for k, v in row.items() if k != "step"}
    assert {(1, "valid_pha_mad"), (2, "valid_pha_mad"), (0, "train_lr_total")} <= values.keys()
    assert sum("decode" in tag for _, tag in values) > 10
    assert SECRET not in (run / "log/starts.jsonl").read_text()
    return values


def test_the_csv_files_hold_all_of_the_log(run, logged):
    tags = {tag.replace("/", "_"): tag for _, tag in logged}
    found = {}
    for path in (run / "boards/csv").iterdir():
        heading, *rows = csv.reader(path.read_text().splitlines())
        assert heading == ["step", tags[path.stem].split("/")[-1]]
        found |= {(int(step), tags[path.stem]): float(value) for step, value in rows}
    assert found == logged


def test_the_events_hold_all_of_the_log(run, logged):
    events = EventAccumulator(str(run / "boards/events")).Reload()
    tags = events.Tags()
    found = {(e.step, tag): e.value for tag in tags["scalars"] for e in events.Scalars(tag)}
    assert found == pytest.approx(logged)
    assert "valid_pred_pha" in tags["images"]


def wandb_records(path):
    """Yield the records of an offline run: LevelDB's log format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        whole += content[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(whole)
            whole = b""


@needs("wandb")
def test_wandb_holds_all_of_the_log_in_one_run(run, logged):
    def as_dict(items):
        return {"/".join(i.nested_key) or i.key: json.loads(i.value_json) for i in items}

    records = [r for path in run.glob("log/wandb/offline-*/*.wandb") for r in wandb_records(path)]
    starts = [record.run for record in records if record.HasField("run")]
    assert len(list(run.glob("log/wandb/offline-*"))) == 2
    assert len({(start.run_id, start.project) for start in starts}) == 1
    assert as_dict(starts[0].config.update)["model_variant"] == "tiny"
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    found = {(row["_step"], tag): value for row in rows for tag, value in row.items()}
    assert {key: found[key] for key in logged} == logged
    assert all(row["step"] == row["_step"] for row in rows)
    assert list(run.glob("log/wandb/offline-*/files/media/images/valid_pred_pha_2_*.png"))


@needs("comet")
def test_comet_holds_all_of_the_log_in_one_experiment(run, logged):
    found, keys, uploads = {}, [], set()
    for path in (run / "comet").glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            keys.append(json.loads(archive.read("experiment.json"))["offline_id"])
            messages = list(map(json.loads, archive.read("messages.json").splitlines()))
        uploads |= {message["payload"].get("upload_type") for message in messages}
        values = filter(None, (message["payload"].get("metric") for message in messages))
        found |= {(each["step"], each["metricName"]): each["metricValue"] for each in values}
    assert keys == [keys[0]] * 2
    assert "visualization" in uploads
    assert not uploads & {"source_code", "git-patch"}
    assert {key: found[key] for key in logged} == logged


@needs("wandb")
def test_wandb_marks_a_failed_run_and_prints_no_traceback(flags, tmp_path):
    settings = flags(config={"wandb": {"enabled": True}}, model_variant="tiny", passes="matting")
    ranks = with_job(_fail_while_logging, settings, environment=lambda rank: offline(tmp_path))
    assert "Traceback" not in ranks.succeed()
    (path,) = tmp_path.glob("run/log/wandb/offline-*/*.wandb")
    assert [r.exit.exit_code for r in wandb_records(path) if r.HasField("exit")] == [1]


def _fail_while_logging(job):
    job.settings.log_dir.mkdir()
    with suppress(MattekdError), ExitStack() as cleanup:
        open_dashboards(job, cleanup)
        raise MattekdError("The disk is gone.")


@pytest.mark.parametrize("monitor", ["csv_monitor", "tensorboard"])
@pytest.mark.tiny
def test_two_runs_with_one_json_do_not_share_a_folder(make_job, tmp_path, monitor):
    config = {monitor: {"enabled": True, "output_path": str(tmp_path / "all"), "job_name": "job"}}
    first, second = (make_job(config=config, passes="matting") for _ in range(2))
    for job in (first, second, first, second):
        with ExitStack() as cleanup:
            (board,) = open_dashboards(job, cleanup).values()
            board.scalars(0, {"loss": 1.0})
    assert sorted(path.name for path in tmp_path.glob("all/job*")) == ["job", "job-2"]


def test_a_monitor_must_start_and_may_then_fail(make_job, tmp_path):
    folder = tmp_path / "csv"
    config = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "csv"}}
    job = make_job(config=config, model_variant="tiny", passes="matting")
    folder.touch()
    with ExitStack() as cleanup:
        with pytest.raises(MattekdError, match='"csv_monitor" cannot start'):
            Logs(job, cleanup)
        folder.unlink()
        logs = Logs(job, cleanup)
        folder.rmdir()
        logs.scalars(0, {"loss": 1.0})
    assert metrics(tmp_path / "run") == [{"step": 0, "loss": 1.0}]
