"""Makes it an error for the host to wait for the GPU, from one log row or save to the next."""

from functools import wraps

from leanloop.memory import gpu
from leanloop.parts.scaler import GradScaler
from leanloop.training.run import TrainingRun


def enforce():
    steps = TrainingRun.steps

    def strict_steps(run, loader):
        if not gpu.is_gpu(run.device):
            yield from steps(run, loader)
            return
        try:
            for batches in steps(run, loader):
                # Until one step has been taken, the host has to know whether it was finite.
                gpu.api().set_sync_debug_mode(2 if run.scaler.stepped else 0)
                yield batches
        finally:
            gpu.api().set_sync_debug_mode(0)

    TrainingRun.steps = strict_steps
    TrainingRun.save, TrainingRun._training_values = map(
        _may_wait, (TrainingRun.save, TrainingRun._training_values)
    )
    GradScaler.is_steady = _may_wait(GradScaler.is_steady)  # asked only when a save is due


def _may_wait(method):
    @wraps(method)
    def allowed(*arguments):
        if gpu.current() is not None:
            gpu.api().set_sync_debug_mode(0)
        return method(*arguments)

    return allowed
