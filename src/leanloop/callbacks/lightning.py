"""The memory log, the findings and a save before the limit, for Lightning's `Trainer`."""

import sys
from typing import TYPE_CHECKING, Any

from leanloop.callbacks.run import CallbackBase
from leanloop.system.errors import needing_extra

# Each of Lightning's two packages refuses the other's callbacks.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback, Trainer
else:
    with needing_extra("lightning"):
        from lightning.pytorch import Callback, Trainer


class MemoryCallback(CallbackBase, Callback):
    """Before memory runs out, it saves last.ckpt in `run_dir` and exits with status 3."""

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._run = self._new_run()
        self._run.begin(trainer.global_step, "call trainer.fit(..., ckpt_path=CHECKPOINT).")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # While gradients accumulate, the step stays the same, and a checkpoint would lose them.
        run, step = self._run, trainer.global_step
        if step > run.step and (shortage := run.after_step(step)):
            trainer.save_checkpoint(path := str(run.folder / "last.ckpt"))
            run.exit_after_saving(shortage, f"call trainer.fit(..., ckpt_path={path!r}).")

    def on_train_end(self, *_: Any) -> None:
        self._run.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._run.close(exception)

    def __getstate__(self) -> dict[str, Any]:
        """A trainer that spawns its ranks pickles its callbacks, and a run's threads cannot be."""
        return vars(self) | {"_run": self._new_run()}
