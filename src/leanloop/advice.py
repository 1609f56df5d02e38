"""Which settings would make a run use less memory."""

from leanloop.config import Config
from leanloop.recipe.model import choose_activations


def leaner(cfg: Config) -> list[str]:
    """Overrides that save memory, all of which a resumed run accepts."""
    advice = []
    if cfg.data.cache == "ram":
        advice.append("data.cache=disk")
    if cfg.memory.keep_freed:
        advice.append("memory.keep_freed=false")
    if cfg.data.storage == "list":
        advice.append("data.storage=mmap")
    could_be_lean = cfg.model.builder == "densenet" and not cfg.trainer.compile
    if could_be_lean and choose_activations(cfg) != "lean":
        advice.append("model.activations=lean")
    batch = cfg.loader.batch_size
    if parts := next((n for n in range(2, batch // 2 + 1) if batch % n == 0), None):
        steps = cfg.trainer.accumulate_steps * parts  # the same global batch, in smaller pieces
        advice += [f"loader.batch_size={batch // parts}", f"trainer.accumulate_steps={steps}"]
    return advice or ["loader.num_workers=0, or a larger memory.limit"]
