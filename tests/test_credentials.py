"""A credential from the environment does not get into a file through code that is saved by value."""

import argparse
import io
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from harness import in_rank

import spawnsafe

SECRET = "c0rrect-" + "h0rse-battery"


def saved(source, value=SECRET):
    """Return `saved` from a module that can't be imported, in which VALUE is the given value."""
    namespace = {"__name__": "nowhere", "VALUE": value, "os": os, "argparse": argparse}
    exec(source, namespace)
    return namespace["saved"]


@pytest.fixture
def rescuing_save():
    spawnsafe.install()
    yield torch.save
    spawnsafe.uninstall()


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("saved = lambda: VALUE", "<global VALUE>"),
        ("saved = (lambda token: lambda: token)(VALUE)", "<closure variable token of"),
        ("saved = lambda token=VALUE: 1", "__defaults__[0]"),
        ("class Client:\n    token = VALUE\nsaved = lambda: Client", ".token (str)"),
        ("class Client:\n    def __call__(self): return VALUE\nsaved = Client()", "<global VALUE>"),
        ("HEADERS = {'auth': f'Bearer {VALUE}'}\nsaved = lambda: HEADERS", "<global HEADERS>['auth']"),
        ("ARGS = argparse.Namespace(keys=[VALUE.encode()])\nsaved = lambda: ARGS", "<global ARGS>.keys[0]"),
        ("USERS = {VALUE: VALUE}\nsaved = lambda: USERS", "<global USERS>.<a key>"),
        ("PAGE = 'x' * 5000 + VALUE\nsaved = lambda: PAGE", "<global PAGE>"),
        ("COPY = dict(os.environ)\nsaved = lambda: COPY", "<global COPY>['SERVICE_TOKEN']"),
        ("from os import environ\nsaved = lambda: environ['HOME']", "<global environ>"),
    ],
)
def test_every_way_to_a_file_refuses(source, path, monkeypatch, tmp_path, rescuing_save):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    function, file = saved(source), tmp_path / "model.pt"
    file.write_bytes(b"old")
    for save in (
        lambda: spawnsafe.save({"hook": function, "weights": torch.ones(1)}, file),
        lambda: rescuing_save([function], file),
        lambda: rescuing_save([spawnsafe.portable(function)], file),
        lambda: pickle.dumps(spawnsafe.portable(function)),
    ):
        with pytest.raises(spawnsafe.PreflightError) as caught:
            save()
        assert {found.kind for found in caught.value.report.culprits} == {"credential"}
        assert path in str(caught.value) and SECRET not in str(caught.value)
    assert file.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("name", "value", "held"),
    [
        ("AWS_SECRET_ACCESS_KEY", "/abcdefgh/ijk", "/abcdefgh/ijk"),
        ("WANDB_API_KEY", "abcdefghijk\n", "abcdefghijk"),
        ("PGPASSWORD", "hunter2", "hunter2"),
        ("OPENAI_KEY", "abcd1234abcd1234", "abcd1234abcd1234"),
        ("HUB", "hf_" + "a" * 30, "hf_" + "a" * 30),
        ("DATABASE_URL", "postgres://me:open-sesame@db/x", "open-sesame"),
        ("DATABASE_URL", "postgres://me:pw@db/x", "postgres://me:pw@db/other"),
    ],
)
def test_what_counts_as_a_credential(name, value, held, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(spawnsafe.PreflightError, match=name):
        spawnsafe.save(saved("saved = lambda: VALUE", held), io.BytesIO())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DATA_DIR", "/data/imagenet-2012"),
        ("TOKENIZER", "bert-base-uncased"),
        ("MAX_TOKENS", "10000000"),
        ("PAD_TOKEN", "<|endoftext|>"),
        ("SORT_KEY", "timestamp"),
        ("HF_TOKEN_PATH", "/run/secrets/hub"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("POSTGRES_PASSWORD", "postgres"),
        ("USE_TOKEN", "true"),
    ],
)
def test_an_ordinary_variable_is_saved(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    spawnsafe.save(saved("saved = lambda: VALUE", value), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)() == value


def test_the_fix_works_and_data_is_saved_as_under_torch(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    function = saved("saved = lambda: os.environ['SERVICE_TOKEN']")
    spawnsafe.save(function, file := io.BytesIO())
    assert SECRET.encode() not in file.getvalue()
    spawnsafe.save([function, {"token": SECRET}], file := io.BytesIO())
    function, data = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert function() == data["token"] == SECRET


def test_a_process_still_gets_it(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    function = spawnsafe.portable(saved("saved = lambda: VALUE"))
    assert pickle.loads(ForkingPickler.dumps(function))() == in_rank(function) == SECRET


def test_a_token_from_the_command_line_is_known_by_its_form():
    source = "ARGS = argparse.Namespace(warmup=10, hub=VALUE)\nsaved = lambda step: step / ARGS.warmup"
    with pytest.raises(spawnsafe.PreflightError, match=r"(?s)<global ARGS>.hub.*access token") as caught:
        spawnsafe.save(saved(source, token := "hf_" + "aB3" * 11), io.BytesIO())
    assert token not in str(caught.value)
    spawnsafe.save(saved(source, "hf_model_name_or_path_of_the_teacher_network"), io.BytesIO())
    spawnsafe.save({"token": token, "saved": saved(source, "")}, io.BytesIO())
