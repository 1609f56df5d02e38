"""Nothing that leanloop writes holds a secret, and a run reads the environment again."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import own
import pytest
import torch
import yaml
from omegaconf import OmegaConf
from running import command, leanloop, put_text, python, train

from leanloop import load_config, recipe
from leanloop import train as train_in_python
from leanloop.cli.verbs.trained import load_trained
from leanloop.config.overrides import to_yaml
from leanloop.system.masking import comparable, is_masked, masked, masked_command
from leanloop.training import resume

SECRET = "s3cr3tVALUE"
PARTS = """
    import own
    def net(num_classes, hub=None, url=None):
        print("Logging in with", hub, url)
        return own.Net(num_classes)
    def colours(hub=None):
        return own.Colours()
"""
FROM_VARIABLE = ["+login=${oc.env:HUB_TOKEN}", "+model.hub=${login}"]


def holders(*folders, secret=SECRET):
    """The files that have the secret in any of their bytes."""
    found = []
    for path in (each for folder in folders for each in Path(folder).rglob("*") if each.is_file()):
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        found += [str(path)] * any(secret.encode() in content for content in contents)
    return found


def with_parts(*overrides):
    put_text("parts.py", PARTS)
    return own.settings(*overrides, model="parts.net", target="parts.colours")


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("postgres://me:p@ss@host/db", "postgres://***@host/db"),
        ("s3://id:se/cret@bucket/a", "s3://***@bucket/a"),
        ("https://ghp_token@github.com/a", "https://***@github.com/a"),
        ("https://host/a.tar?X-Amz-Date=1&X-Amz-Signature=abc&b=2", "https://host/a.tar?***"),
        ("https://host/a?sv=1&sig=abc", "https://host/a?***"),
        ("https://me:${oc.env:P}@host/a?token=${oc.env:T}", None),
        ("https://host:80/a@b?page=2", None),
        ("ssh://git@host/a", None),
    ],
)
def test_only_the_credentials_in_a_url_are_masked(text, written):
    assert masked(text) == (written or text)


@pytest.mark.parametrize(
    ("name", "value", "written"),
    [
        ("dsn", "host=db password=ab user=me", "host=db password=*** user=me"),
        ("dsn", "host=db password = 'a b'", "host=db password = ***"),
        ("url", "jdbc:sqlserver://db;password=a b;x=1", "jdbc:sqlserver://db;password=***;x=1"),
        ("url", "jdbc:mysql://db/a?password=ab&x=1", "jdbc:mysql://db/a?password=***&x=1"),
        ("header", "Authorization: Bearer ab", "Authorization: Bearer ***"),
        ("credentials", {"_target_": "a.B", "id": "me"}, {"_target_": "a.B", "id": "***"}),
        ("auth", ["bob", "pw"], ["***", "***"]),
        *[(name, "ab", "***") for name in ("credentials", "db_pass", "smtp_pass", "hf_token")],
        ("password", 1234, "***"),
        *[(name, SECRET, "***") for name in ("key", "license_key", "my_token")],
        *[("key", word, None) for word in ("image", "observation.images.top", "layer4.conv2")],
        *[("pad_token", word, None) for word in ("max", "average", "[CLS]", "<|endoftext|>", 0)],
        *[("use_auth", False, None), ("max_tokens", 512, None), ("n_pass", 2, None)],
        *[("author", "bob", None), ("bypass", "all", None), ("root", "/d/pass=1/a", None)],
    ],
)
def test_a_typed_setting_is_masked_by_its_name_and_value(name, value, written):
    stored = masked({"model": {name: value}})
    assert stored == {"model": {name: written or value}}
    assert is_masked(stored) == bool(written)


@pytest.mark.parametrize(
    ("setting", "variable", "is_compared"),
    [
        ("pooling=${oc.env:POOL}", "POOL", True),
        ("layers=['a_${oc.env:POOL}']", "POOL", True),
        ("key=VALUE", "POOL", True),
        ("url='https://host/a?file=VALUE&key=s3cr3tVALUE'", "POOL", True),
        ("dsn='host=${oc.env:HOST} password=ab'", "HOST", True),
        ("hub='Bearer ${oc.env:HF_TOKEN}'", "HF_TOKEN", False),
        ("api_key=${oc.env:A}", "A", False),
        ("password=VALUE", "A", False),
        ("url='https://me:${oc.env:A}@host'", "A", False),
        ("dsn='host=db password=VALUE'", "A", False),
    ],
)
def test_a_concealed_value_has_a_digest_unless_it_is_a_credential(
    setting, variable, is_compared, monkeypatch
):
    def digests(value, salt="salt"):
        monkeypatch.setenv(variable, value)
        cfg = load_config(f"+model.options.{setting.replace('VALUE', value)}")
        return resume.secret_digests(cfg, salt)

    monkeypatch.setattr(resume, "slow_digest", lambda text, salt: (text, salt))
    first = digests("f1rstT3xt")
    assert (first != digests("s3condT3xt")) == is_compared
    assert (first != digests("f1rstT3xt", "pepper")) == is_compared


@pytest.mark.slow
def test_a_changed_concealed_value_is_asked_about(monkeypatch):
    monkeypatch.setenv("POOL", "maximum")
    words = with_parts("+model.hub=${oc.env:POOL}", "run_dir=run", "trainer.stop_after=2")
    train_in_python(load_config(*words).as_dict())
    assert not holders("run", secret="maximum")
    assert train_in_python(load_config("resume=run", "trainer.stop_after=3")).summary["steps"] == 3
    monkeypatch.setenv("POOL", "average")
    with pytest.raises(ValueError, match=r"model\.hub changed") as asked:
        train_in_python(load_config("resume=run"))
    with pytest.raises(ValueError, match=r"model\.hub has another value"):
        load_trained(load_config(*words, "checkpoint=run"), recipe)
    override = str(asked.value).split()[-1].strip("'")
    assert train_in_python(load_config("resume=run", override)).summary["status"] == "finished"


def test_a_secret_may_move_into_the_environment_but_a_host_may_not_change():
    stored = comparable({"token": "***", "url": "db://***@host"})
    assert stored == comparable({"token": "${oc.env:T}", "url": "db://me:${oc.env:P}@host"})
    assert stored != comparable({"token": "***", "url": "db://***@other"})


@pytest.mark.parametrize(
    ("typed", "written"),
    [
        (["x.py", "--token", "ab", "--lr", "0.1"], ["x.py", "--token", "***", "--lr", "0.1"]),
        (["--api-key=a b", "HF_TOKEN=ab"], ["--api-key=***", "HF_TOKEN=***"]),
        (["-c", "python x.py --password ab -v"], ["-c", "python x.py --password *** -v"]),
        (["-u", "bob:ab", "--user", "bob:ab"], ["-u", "bob:***", "--user", "bob:***"]),
        (["--user=bob:ab", "curl -u bob:ab x"], ["--user=bob:***", "curl -u bob:*** x"]),
        (["--pw", "ab", "--token_value", "ab"], ["--pw", "***", "--token_value", "***"]),
        (["--api-keys", "a", "b", "-v", "c"], ["--api-keys", "***", "***", "-v", "c"]),
        (["--authorization", "Bearer", "ab", "c"], ["--authorization", "Bearer", "***", "c"]),
        (["x --authorization Bearer ab c"], ["x --authorization Bearer *** c"]),
        (["+a.auth=[bob, ab]", "+b={c:1,password:12}"], ["+a.auth=***", "+b={c:1,password:***"]),
        (["python", "-u", "x.py", "--max_tokens", "512", "+model.pool_token=mean,max"], None),
        (["+dsn='host=db password=ab'"], ["+dsn='host=db password=***'"]),
        (["-t", SECRET], ["-t", "***"]),
        (["+hub.token=${oc.env:T}", "class_token=false", "--use-token", "--max-tokens", "9"], None),
    ],
)
def test_a_command_keeps_all_but_its_secrets(typed, written, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    assert masked_command(typed) == (written or typed)


@pytest.mark.parametrize("text", ["a *** b", "**/*.png", "x=****", "***"])
def test_stars_that_someone_typed_are_no_mask(text):
    assert not is_masked({"banner": text})


def test_a_value_is_stored_by_where_it_came_from(monkeypatch, tmp_path):
    put_text("a b/labels.csv", "")
    for name, value in {"N": "1", "ROOT": str(tmp_path / "a b"), "NAME": "densenet"}.items():
        monkeypatch.setenv(name, value)
    words = ["data.root=${oc.env:ROOT}", "data.labels=labels.csv", "+name=${oc.env:NAME}"]
    words += ["seed='${oc.decode:${oc.env:N}}'", "+a={b:['1_${oc.env:N}_${now:%Y}']}", "+c=${a}"]
    cfg = load_config(*words, r"+plain='\${oc.env:N}'", "+unset=${oc.env:NO_SUCH,x}")
    stored = yaml.safe_load(text := to_yaml(cfg))
    assert stored["a"] == stored["c"] == {"b": [f"1_${{oc.env:N}}_{cfg.a.b[0][-4:]}"]}
    assert stored["seed"] == "${oc.decode:${oc.env:N}}"
    assert stored["data"]["labels"] == "${oc.env:ROOT}/labels.csv"
    assert (stored["model"]["builder"], stored["data"]["image_size"]) == ("densenet", 224)
    assert OmegaConf.to_container(OmegaConf.create(text), resolve=True) == cfg.as_dict()


@pytest.mark.slow
def test_no_file_holds_a_variables_value_and_a_rotated_one_resumes(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    monkeypatch.setenv("SEED", "1")
    words = with_parts(*FROM_VARIABLE, "+model.url='https://me:${login}@host/x'")
    words += ["+data.datasets.train.hub='Bearer ${login}'", "seed='${oc.decode:${oc.env:SEED}}'"]
    words += ["logger=tensorboard", "trainer.report=true", "hydra.job.env_copy=[HUB_TOKEN]"]
    assert SECRET in command("train", "run", *words, "trainer.stop_after=2", status=75).output
    assert not holders("run")
    assert "Logging in with ${oc.env:HUB_TOKEN} " in Path("run/train.log").read_text()

    monkeypatch.setenv("HUB_TOKEN", f"new-{SECRET}")
    monkeypatch.setenv("SEED", "2")
    assert "seed was 1 and is now 2" in leanloop("train", "resume=run", status=2)
    monkeypatch.setenv("SEED", "1")
    assert f"with new-{SECRET} https://me:new-{SECRET}@" in leanloop("train", "resume=run")

    asked = command("export", "out", "checkpoint=run", "model._target_=parts.net", status=2)
    assert "${oc.env:HUB_TOKEN}" in asked.output and SECRET not in asked.output
    for verb in ("export", "evaluate"):
        command(verb, "out", "--config-path", "run/.hydra", "checkpoint=run", "export.onnx=false")
    assert Path("run/evaluation.json").exists()
    assert not holders("run", "out")


@pytest.mark.slow
def test_a_typed_secret_is_not_stored_and_is_asked_for_again(monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    typed = [f"++model.url='https://me:{SECRET}@host/x'", f"++hub.token={SECRET}"]
    words = [*with_parts(*typed), "run_dir=run", "trainer.stop_after=2", "logger=wandb"]
    output = python("-m", "leanloop", "train", *words, status=75)
    assert "Warning" not in output and SECRET not in output.partition("To resume:")[2]
    assert not holders("run")
    assert "++model.url=VALUE" in leanloop("train", "resume=run", status=2)
    rotated = [word.replace(SECRET, f"{SECRET}2") for word in typed]
    assert "Resuming" in leanloop("train", "resume=run", *rotated)
    assert not holders("run")


@pytest.mark.slow
def test_a_root_from_the_environment_is_found_again_but_never_published(photos, monkeypatch):
    monkeypatch.setenv("PHOTOS", str(shutil.copytree(photos, Path(SECRET).absolute())))
    train("${oc.env:PHOTOS}", "run", "trainer.max_steps=1")
    scores = command("evaluate", "out", "checkpoint=run").json("evaluation.json")
    assert (scores["samples"], scores["data"]) == (9, "${oc.env:PHOTOS}")
    command("check", "out", "data.root=${oc.env:PHOTOS}/val/red", status=2)
    assert not holders("run", "out")

    monkeypatch.setenv("OTHER", f"other-{SECRET}")
    saved = torch.load("run/checkpoints/best.pt")
    saved["data"]["root"] = "${oc.env:OTHER}"
    torch.save(saved, "a.pt")
    refusal = command("evaluate", "out", "checkpoint=a.pt", status=2).output
    assert "${oc.env:OTHER}" in refusal and SECRET not in refusal


@pytest.mark.slow
def test_a_config_of_the_callers_own_application_keeps_its_references(monkeypatch):
    monkeypatch.setenv("HUB", SECRET)
    job = OmegaConf.create(load_config(*with_parts("run_dir=run")).as_dict())
    job.model.hub = "${oc.env:HUB}"
    train_in_python(job)
    assert load_config("resume=run").model.hub == SECRET
    assert not holders("run")


@pytest.mark.slow
def test_a_sweep_a_comparison_and_a_watched_command_keep_no_secret(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    urls = ",".join(f"'https://me:{SECRET}-url@{host}'" for host in "ab")
    words = with_parts(*FROM_VARIABLE, f"+model.url={urls}")
    leanloop("train", "-m", *words, "trainer.max_steps=1", "run_dir=sweep")
    leanloop("compare", *words, "compare.steps=1", "run_dir=compared")
    script = [sys.executable, "-c", "pass", "--token", f"{SECRET}-typed"]
    python("-m", "leanloop", "watch", "run_dir=watched", "--", *script)
    assert "https://***@b" in Path("sweep/sweep.csv").read_text()
    assert not holders("sweep", "compared", "watched")
