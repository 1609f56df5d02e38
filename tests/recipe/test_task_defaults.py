import pytest

from leanloop import load_config


@pytest.mark.parametrize("choice", ["task=regression", "task.name=regression"])
def test_a_regression_keeps_the_whole_picture_however_it_is_chosen(choice):
    cfg = load_config(choice)
    assert (cfg.augment.resize, cfg.augment.flip, cfg.task.label_smoothing) == ("pad", "none", 0)


def test_several_labels_are_not_smoothed():
    assert load_config("task.name=multilabel").task.label_smoothing == 0
