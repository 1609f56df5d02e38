"""What a recipe can ask of the session, with a recipe of the tests' own."""

from contextlib import contextmanager
from fractions import Fraction

import numpy as np
import pytest
import torch
import toy
from PIL import Image
from running import read_rows

from leanloop import load_config
from leanloop.recipe.loop import Trainer
from leanloop.system.errors import Interrupted
from leanloop.training.job import claiming
from leanloop.training.run import TrainingRun


@contextmanager
def open_session(cfg):
    with claiming(cfg) as claim, TrainingRun(cfg, claim) as run:
        yield run


def session(*overrides):
    return open_session(load_config(*toy.SETTINGS, "run_dir=run", *overrides))


def fit(trainer, in_each_step=lambda: None):
    run = trainer.run
    while not run.finished:
        for batches in run.steps(trainer.loader):
            trainer.train_step(batches)
            in_each_step()
        run.validated(trainer.evaluate("val"))


class Tally:
    def __init__(self):
        self.draws = []

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state):
        self.draws = state["draws"]


def tallied(*overrides, draw=lambda: torch.rand(()).item()):
    with session(*overrides) as run:
        trainer, tally = Trainer(run), Tally()
        run.restore(tally=tally)
        fit(trainer, lambda: tally.draws.append(draw()))
    return tally.draws


def test_anything_with_a_state_dict_is_saved_and_restored():
    with pytest.raises(Interrupted):
        tallied("trainer.stop_after=4")
    assert tallied() == tallied("run_dir=whole")
    assert len(set(tallied("trainer.epochs=4"))) == 12


def test_a_state_that_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="Fraction"):
        tallied(draw=lambda: Fraction(1))
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_misuse_of_restore_is_refused():
    with session() as run:
        trainer = Trainer(run)
        for name, kept, said in (("model", Tally(), "another name"), ("x", 1, "state_dict")):
            with pytest.raises(ValueError, match=said):
                run.restore(**{name: kept})
        fit(trainer)
        with pytest.raises(ValueError, match="set-up"):
            run.restore(late=Tally())


def test_an_optimizer_that_would_not_be_saved_is_refused():
    with pytest.raises(ValueError, match=r"run\.restore"), session() as run:
        trainer = Trainer(run)
        trainer.optimizer = torch.optim.SGD([{"params": trainer.model.parameters(), "peak_lr": 0}])
        fit(trainer)


def test_nothing_is_saved_from_inside_a_step(tmp_path):
    with pytest.raises(ValueError, match="between steps"), session() as run:
        fit(Trainer(run), run.save)
    assert not (tmp_path / "run/checkpoints").exists()


def test_scalars_are_logged_in_and_out_of_a_step(tmp_path):
    with session() as run:
        fit(Trainer(run), lambda: run.log(number=torch.tensor([run.step + 1])))
        run.log(afterwards=0.1)
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert [row["number"] for row in rows if row["split"] == "train"] == [3, 6, 9]
    assert rows[-1] == {"step": 9, "split": "extra", "afterwards": 0.1}


@pytest.mark.parametrize("shape", [(8, 9), (8, 9, 3), (3, 8, 9), (1, 8, 9), (1, 8, 9, 3)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int64])
def test_an_image_is_logged_in_any_usual_layout(tmp_path, shape, dtype):
    image = torch.zeros(shape, dtype=dtype)
    image.view(-1)[0] = 255
    with session() as run:
        Trainer(run)
        run.log_image("../a/b", image)
        run.log_image("none", image[:0])
    (file,) = (tmp_path / "run/logged_images").iterdir()
    pixels = np.asarray(Image.open(file))
    assert (pixels.shape, pixels[0, 0, 0], pixels[1:].max()) == ((8, 9, 3), 255, 0)


def test_a_runs_settings_are_frozen_but_a_scripts_are_not():
    cfg = load_config(*toy.SETTINGS)
    cfg.run_dir, cfg.trainer.max_steps = "run", 2
    with open_session(cfg) as run:
        with pytest.raises(AttributeError, match="replace"):
            run.cfg.trainer.max_steps = 3
        changed = run.cfg.replace({"trainer.max_steps": 3, "seed": 1})
        fit(Trainer(run))
    assert (run.step, run.cfg.seed, changed.trainer.max_steps, changed.seed) == (2, 0, 3, 1)
