"""The memory log, the findings and a save before the limit, for Hugging Face's `Trainer`."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from leanloop.callbacks.run import CallbackBase
from leanloop.system.errors import Failure, OutOfMemory, needing_extra

with needing_extra("transformers"):
    from transformers import Trainer, TrainerCallback


class MemoryCallback(CallbackBase, TrainerCallback):
    """Before memory runs out, it has the trainer save a checkpoint, and exits with status 3."""

    _shortage: OutOfMemory | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.close(Failure("Training started again."))  # if an error went unseen
        self._run, self._shortage = self._new_run(), None
        self._run.begin(state.global_step, "call trainer.train(resume_from_checkpoint=True).")
        # The trainer tells no callback of an exception, so its methods are wrapped meanwhile.
        callers = (each.frame.f_locals.get("self") for each in inspect.stack(0))
        trainer = next(each for each in callers if isinstance(each, Trainer))
        for name in ("_run_epoch", "_finalize_training"):
            if method := getattr(trainer, name, None):
                setattr(trainer, name, partial(self._closing_on_error, method))
                self._run.resources.callback(delattr, trainer, name)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        shortage = self._run.after_step(state.global_step)
        if shortage and state.global_step < state.max_steps:
            self._shortage, control.should_save, control.should_evaluate = shortage, True, False

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._shortage:
            path = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
            how = f"call trainer.train(resume_from_checkpoint={path!r})."
            self._run.exit_after_saving(self._shortage, how)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.close()

    def _closing_on_error(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._run.close(error)
            raise
