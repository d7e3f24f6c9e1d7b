import copy
import dataclasses
from argparse import Namespace

import pytest
import torch

from pyutils._core.secrets import redact_urls, without_secrets

RANDOM = "0123456789abcdefABCDEF0123456789abcd"


@pytest.mark.parametrize(
    "name",
    [
        *("hf_token", "token", "use_auth_token", "push_to_hub_token", "WANDB_API_KEY", "apiKey"),
        *("db.password", "aws_secret_access_key", "client-secret", "wandb_key"),
    ],
)
def test_a_credential_is_known_by_its_name(name):
    assert without_secrets({name: "x", "lr": 0.1}) == {name: None, "lr": 0.1}


@pytest.mark.parametrize(
    ("name", "value", "kept"),
    [
        ("acme_token", RANDOM, None),
        ("command", f"train.py --login hf_{RANDOM} -v", "train.py --login  -v"),
        ("data", "https://host/a.tar?X-Amz-Signature=1&b=2", "https://host/a.tar"),
        ("shards", ["postgresql://me:p@ss@host/db"], ["postgresql://host/db"]),
    ],
)
def test_a_credential_is_known_by_its_form(name, value, kept):
    assert without_secrets({name: value}) == {name: kept}


def test_other_settings_are_not_even_copied():
    settings = {
        "pad_token": "<|reserved_special_token_250|>",
        "initializer_token": "toy",
        "checkpoint_key": "teacher",
        "metric_key": "validation/top1_accuracy_at_224",
        "hf_token": True,
        "vocabulary": {"password": 7},
        "cursor": "https://host/rows?page=3",
        "sha": RANDOM,
        "weight": torch.ones(2),
    }
    settings["itself"] = settings
    assert without_secrets(settings) is settings


@dataclasses.dataclass(frozen=True)
class Hub:
    token: str | None


def test_nested_settings_keep_their_types_and_the_original_its_secrets():
    args = Namespace(hub=Hub("x"), env=[{"HF_TOKEN": "x"}], api_key=("x",))
    before = copy.deepcopy(args)
    expected = Namespace(hub=Hub(None), env=[{"HF_TOKEN": None}], api_key=(None,))
    assert without_secrets(args) == expected and args == before


def test_a_printed_url_loses_its_login_and_any_query():
    assert redact_urls("from https://me:pw@host/a.pth?s=1 on") == "from https://host/a.pth on"
    assert redact_urls("runs/what?.pth") == "runs/what?.pth"
