import pytest

from leanloop.run.directions import is_higher_better


@pytest.mark.parametrize(
    ("names", "is_higher"),
    [
        ("top1 acc_top5 pearson_r age_r2 dog_f1 f2", True),
        ("error_top1 err_top5 mae_r loss_f", False),
        ("miss_top1 error_map mae_r2", None),
    ],
)
def test_a_suffix_does_not_turn_an_error_into_a_score(names, is_higher):
    assert {is_higher_better(name) for name in names.split()} == {is_higher}
