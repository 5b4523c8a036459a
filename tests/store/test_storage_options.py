"""`storage_options` in other libraries' spellings. Nothing here makes a request."""

import pytest

import trajframe as tj
from trajframe.store.storage_options import azure_options, google_options, normalized


def test_options_come_in_one_spelling():
    given = {
        "AWS_REGION": "here",
        "anon": True,
        "token": None,
        "client_kwargs": {"endpoint_url": "e", "region_name": "x"},
    }
    assert dict(normalized(given)) == {"region": "here", "skip_signature": "true", "endpoint": "e"}
    assert dict(normalized({"timeout": "1min 500ms"})) == {"timeout": "60.5"}


@pytest.mark.parametrize("options", [{"timeout": "soon"}, {"timeout": "-5s"}, {"timeout": 0}, {"max_retries": "many"}])
def test_a_bad_value_is_refused_by_its_name(options):
    with pytest.raises(tj.TrajframeError, match=f"{next(iter(options))} in storage_options"):
        normalized(options)


def test_gcsfs_tokens_are_understood():
    assert google_options({"token": "anon", "project": "p"}) == {"skip_signature": "true"}
    assert google_options({"token": "key.json"}) == {"application_credentials": "key.json"}
    assert google_options(dict(normalized({"token": {"a": "b"}}))) == {"service_account_key": '{"a": "b"}'}


def test_an_azure_account_is_named_once(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=lab;AccountKey=YQ==")
    assert azure_options("az://box", {}) == {"account_name": "lab", "account_key": "YQ=="}
    assert azure_options("abfss://box@lab.dfs.core.windows.net", {}) == {"account_key": "YQ=="}
    with pytest.raises(tj.TrajframeError, match="name another"):
        azure_options("abfss://box@lab.dfs.core.windows.net", {"account_name": "other"})
