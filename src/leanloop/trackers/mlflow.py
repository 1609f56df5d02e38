"""logger=mlflow. The run directory keeps the tracked run's id, so a resumed run goes on in it."""

import re
import time
from contextlib import nullcontext, suppress
from os.path import abspath
from pathlib import Path
from typing import Any

from filelock import FileLock

from leanloop.store.files import read_json, write_json
from leanloop.system.errors import needing_extra
from leanloop.system.masking import scrubbed

with needing_extra("mlflow"):
    from mlflow import MlflowClient, MlflowException, get_tracking_uri
    from mlflow.entities import Metric, Param, RunTag

from torchvision.transforms.v2.functional import to_pil_image

SQLITE = "sqlite:///"
STATUSES = {"finished": "FINISHED", "interrupted": "KILLED"}


class MLflow:
    def __init__(
        self,
        run_dir: Path,
        tracking_uri: str | None = None,
        experiment_name: str = "leanloop",
        run_name: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        uri, record = tracking_uri or get_tracking_uri(), run_dir / "mlflow_run.json"
        runs = read_json(record)  # by server, since the run may move to another
        server = scrubbed(re.sub(r"//[^/]*@", "//", uri))  # without a password
        # A relative path must lead to the same file when the run resumes from another folder.
        known = runs.get(server, {})
        file = known.get("file") or (uri.startswith(SQLITE) and abspath(uri.removeprefix(SQLITE)))
        # The jobs of a sweep would all create the tables at once.
        with FileLock(f"{file}.lock") if file else nullcontext():
            self._client = client = MlflowClient(f"{SQLITE}{file}" if file else uri)
            if not (known or client.get_experiment_by_name(experiment_name)):
                with suppress(MlflowException):  # another job was quicker
                    client.create_experiment(experiment_name)
        if known:
            client.update_run(known["id"], "RUNNING")
        else:
            experiment: Any = client.get_experiment_by_name(experiment_name)
            run = client.create_run(experiment.experiment_id, None, tags, run_name or run_dir.name)
            known = {"id": run.info.run_id, "file": None if uri == f"{SQLITE}{file}" else file}
            write_json(record, runs | {server: known})
        self._id: str = known["id"]

    def log_hyperparams(self, params: dict[str, Any]) -> None:
        """MLflow never changes a parameter, so what a resumed run has changed becomes a tag."""
        before = self._client.get_run(self._id).data.params
        texts = {_name(key): str(value)[:500] for key, value in params.items()}
        new = [Param(key, text) for key, text in texts.items() if key not in before]
        tags = [RunTag(f"resumed.{k}", v) for k, v in texts.items() if before.get(k, v) != v]
        self._client.log_batch(self._id, params=new, tags=tags)

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        self._client.log_batch(
            self._id, [Metric(_name(k), v, now, step) for k, v in metrics.items()]
        )

    def log_image(self, name: str, image: Any, step: int) -> None:
        file = re.sub(r"[^\w-]", "_", f"{name}_{step:06}")
        self._client.log_image(self._id, to_pil_image(image), f"images/{file}.png")

    def finalize(self, status: str) -> None:
        self._client.set_terminated(self._id, STATUSES.get(status, "FAILED"))


def _name(key: str) -> str:
    return re.sub(r"[^\w\-./ ]", "_", key)  # MLflow refuses a whole batch for one other character
