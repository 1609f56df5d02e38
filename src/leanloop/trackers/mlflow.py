"""logger=mlflow. The run directory keeps the tracked run's id, so a resumed run goes on in it."""

import re
import time
from pathlib import Path
from typing import Any

from leanloop.errors import needing_extra
from leanloop.files import read_json, write_json

with needing_extra("mlflow"):
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

from torchvision.transforms.v2.functional import to_pil_image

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
        self._client = client = MlflowClient(tracking_uri)
        record = run_dir / "mlflow_run.json"
        ids = read_json(record)  # by server, since the run may move to another
        server = re.sub(r"//[^/]*@", "//", client.tracking_uri)  # without a password
        if server in ids:
            client.update_run(ids[server], "RUNNING")
        else:
            known = client.get_experiment_by_name(experiment_name)
            experiment = known.experiment_id if known else client.create_experiment(experiment_name)
            run = client.create_run(experiment, tags=tags, run_name=run_name or run_dir.name)
            write_json(record, ids := ids | {server: run.info.run_id})
        self._id: str = ids[server]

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
