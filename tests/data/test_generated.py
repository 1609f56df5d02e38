import random
from itertools import islice

import numpy as np
import plants
import pytest
import torch
from torch.utils.data import DataLoader

from leanloop import GeneratedDataset, load_config, open_batches


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_no_global_draw_is_replayed_across_16_workers():
    data = GeneratedDataset(plants.global_draws, seed=1)
    loader = DataLoader(data, None, num_workers=16, multiprocessing_context="fork")
    samples = [tuple(sample) for sample in islice(loader, 480)]
    assert len({draw for sample in samples for draw in sample}) == 3 * 480
    assert samples == list(islice(data, 480))


def test_it_leaves_the_global_generators_alone():
    def reseed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    reseed()
    expected = plants.global_draws()
    reseed()
    GeneratedDataset(plants.global_draws)[5]
    assert plants.global_draws() == expected


def test_a_function_may_take_a_generator_and_streams_can_be_sliced():
    def first(count, **options):
        return list(islice(GeneratedDataset(lambda rng: rng.random(), **options), count))

    assert first(3, start=4, rank=1, world_size=2) == first(10)[5::2]
    assert not set(first(50)) & set(first(50, seed=1))


def test_a_stream_is_new_every_epoch_and_apart_from_validation():
    stream = ["data=stream", "data.function=plants.sample_from_globals", "data.train_samples=64"]
    cfg = load_config(
        *stream, "data.num_classes=4", "loader.sampling=infinite", "loader.num_workers=2"
    )
    with open_batches(cfg, "train") as train, open_batches(cfg, "val") as val:
        draws = torch.cat([inputs for inputs, _ in [*islice(train, 10), *val]])
    assert draws.numel() == draws.unique().numel() == 3 * (320 + 256)


def test_a_label_out_of_range_names_the_setting():
    cfg = load_config("data=stream", "data.function=plants.label_nine", "data.num_classes=4")
    with pytest.raises(ValueError, match=r"data\.num_classes"), open_batches(cfg):
        pass


def test_stop_iteration_in_sample_code_is_not_the_end_of_the_data():
    cfg = load_config("data=stream", "data.function=plants.stops_iteration", "data.num_classes=4")
    with pytest.raises(RuntimeError, match="StopIteration"), open_batches(cfg):
        pass


def test_a_stream_does_not_pass_over_a_folder(photos):
    cfg = load_config("data=stream", f"data.root={photos}")
    with pytest.raises(ValueError, match=r"data\.root has no effect"), open_batches(cfg):
        pass
