"""Which settings would make a run use less memory."""

from leanloop.config import Config
from leanloop.recipe.model import choose_activations


def leanest_activations(cfg: Config) -> str:
    way = "lean" if cfg.model.builder == "densenet" else "checkpoint"
    return choose_activations(cfg.replace({"model.activations": way}))


def leaner(cfg: Config) -> list[str]:
    """Overrides that save memory, all of which a resumed run accepts."""
    advice = []
    if cfg.data.cache == "ram":
        advice.append("data.cache=disk")
    if cfg.memory.keep_freed:
        advice.append("memory.keep_freed=false")
    if cfg.data.storage == "list":
        advice.append("data.storage=mmap")
    if choose_activations(cfg) != leanest_activations(cfg):
        advice.append(f"model.activations={leanest_activations(cfg)}")
    batch = cfg.loader.batch_size
    if parts := next((n for n in range(2, batch // 2 + 1) if batch % n == 0), None):
        steps = cfg.trainer.accumulate_steps * parts  # the same global batch, in smaller pieces
        advice += [f"loader.batch_size={batch // parts}", f"trainer.accumulate_steps={steps}"]
    return advice or ["loader.num_workers=0, or a larger memory.limit"]
