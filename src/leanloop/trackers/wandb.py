"""logger=wandb. The run directory keeps the tracked run's id, so a resumed run goes on in it."""

import uuid
from pathlib import Path
from typing import Any

from leanloop.store.files import read_json, write_json
from leanloop.system.errors import needing_extra

with needing_extra("wandb"):
    import wandb

from torchvision.transforms.v2.functional import to_pil_image


class WandB:
    def __init__(self, run_dir: Path, **options: Any) -> None:
        record = run_dir / "wandb_run.json"
        run_id = options.pop("id", None) or read_json(record).get("id") or uuid.uuid4().hex[:12]
        write_json(record, {"id": run_id})
        defaults: dict[str, Any] = {"dir": run_dir, "name": run_dir.name, "resume": "allow"}
        # A run of its own, beside any that the calling program has. The terminal stays ours.
        defaults["reinit"] = "create_new"
        # wandb's metadata has the command line as it was typed, with any secret in it.
        settings = {"console": "off", "quiet": True, "x_disable_meta": True}
        options["settings"] = settings | (options.get("settings") or {})
        self._run = wandb.init(id=run_id, **defaults | options)
        # wandb's own step cannot go back, but ours does when a run resumes.
        self._run.define_metric("*", step_metric="global_step")

    def log_hyperparams(self, params: dict[str, Any]) -> None:
        self._run.config.update(params, allow_val_change=True)

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        self._run.log(metrics | {"global_step": step})

    def log_image(self, name: str, image: Any, step: int) -> None:
        self.log_metrics({f"images/{name}": wandb.Image(to_pil_image(image))}, step)

    def finalize(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=int(status not in ("finished", "interrupted")))
