import pytest
from hydra import compose, initialize_config_dir

from leanloop import load_config
from leanloop.config.composing import CONFIG_DIR
from leanloop.config.overrides import sweep_choices, to_yaml


def test_a_real_folder_changes_the_demo_defaults(tmp_path):
    demo, real = load_config(), load_config(f"data.root={tmp_path}")
    assert (demo.data.image_size, demo.model.pretrained) == (32, False)
    assert (real.data.image_size, real.model.pretrained) == (224, True)
    assert real.model.name == "densenet121"


@pytest.mark.parametrize(
    "name",
    ["my photos", "a,b", "k=v", "é ü", "2024_01", "(1) [x] & #", "it's", "${x}", "a\\", "true"],
)
def test_paths_work_as_typed(tmp_path, name):
    (tmp_path / name).mkdir()
    assert load_config(f"data.root={name}").data.root == str(tmp_path / name)


def test_home_and_hydra_quotes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a b").mkdir()
    assert load_config("data.root=~/a b").data.root == str(tmp_path / "a b")
    assert load_config("data.root='a b'").data.root == str(tmp_path / "a b")


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("loader.num_worker=4", "Did you mean loader.num_workers?"),
        ("batch_size=4", "loader.batch_size"),
        ("typo=3", "+typo=VALUE"),
        ("+model.typo=3", "no setting model.typo"),
        ("+loader.typo=3", "no setting loader.typo"),
        ("data.storage=lsit", "'mmap', 'numpy', 'tensor' or 'list'"),
        ("loader.num_workers=65", "64"),
        ("loader.batch_size=0", "loader.batch_size=0"),
        ("loader.batch_size=true", "integer"),
        ("memory.limit=lots", "8GiB"),
        ("memory.limit=8", "unit"),
        ("data.value_range=[5,1]", "[low,high]"),
        ("model=resnet", "densenet121"),
        ("data.root=nowhere", "does not exist"),
        ("data.storage=list,numpy", "--multirun"),
        ("seed=(", "KEY=VALUE"),
        ("photos", "KEY=VALUE"),
        ("/", "data.root=PATH"),
        ("model.options.depth=3", "+model.options.depth="),
        ("resume=.", "config.yaml"),
        ("experiment=trashnet", "data.root"),
    ],
)
def test_a_bad_setting_gets_one_line(override, said):
    with pytest.raises(ValueError) as caught:
        load_config(override)
    assert said in str(caught.value)
    assert "\n" not in str(caught.value)


def test_resume_takes_the_runs_settings_under_the_overrides(tmp_path):
    own = load_config("model=densenet_small", "data.storage=list", "loader.num_workers=3", "seed=4")
    (tmp_path / "config.yaml").write_text(to_yaml(own))
    cfg = load_config("resume=.", "data.storage=mmap", "experiment=low_memory", "data.root=.")
    assert (cfg.model.name, cfg.seed, cfg.data.image_size) == ("densenet_small", 4, 32)
    assert (cfg.data.storage, cfg.loader.num_workers, cfg.run_dir) == ("mmap", 1, str(tmp_path))


def test_sweeps_split_values_but_not_existing_paths(tmp_path):
    (tmp_path / "a,b").mkdir()
    assert sweep_choices(["seed=1,2", "data.root=a,b"]) == [
        ["seed=1", "seed=2"],
        ["data.root='a,b'"],
    ]


def test_a_config_file_is_read_again_once_it_has_changed(tmp_path):
    for seed in (1, 2, 1):
        (tmp_path / "config.yaml").write_text(f"defaults: [leanloop, _self_]\nseed: {seed}")
        assert load_config("--config-path=.").seed == seed


def test_load_config_inside_another_hydra_application():
    with initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        assert load_config("seed=3").seed == 3
        assert compose("config").seed == 0
