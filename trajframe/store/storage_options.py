"""`storage_options` as people write them for fsspec, polars or obstore, in one spelling."""

import json
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from trajframe.errors import TrajframeError, require_between, require_whole

# Sorted pairs of text, which can be a cache's key. A duration is in seconds.
Options = tuple[tuple[str, str], ...]

DURATIONS = ("timeout", "connect_timeout")
_DURATION = r"(\d+(?:\.\d+)?) *(ms|mi|[smhd]|$)[a-z]* *"
_UNITS = {"ms": 0.001, "mi": 60, "s": 1, "m": 60, "h": 3600, "d": 86400}
_OTHER_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "profile_name": "profile",
    "requester_pays": "request_payer",
    "azure_storage_account_name": "account_name",
    "headers": "default_headers",
}
_CONNECTION_STRING = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


def normalized(options: Mapping[str, Any] | None) -> Options:
    """The options under obstore's names. One that is None is not given."""
    if options is not None and not isinstance(options, Mapping):
        raise TrajframeError(f"storage_options must be a dict, not {type(options).__name__}.")
    found: dict[str, str] = {}
    for key, value in (options or {}).items():
        name = str(key).lower().removeprefix("aws_")
        name = _OTHER_NAMES.get(name, name)
        if name == "client_kwargs":
            found = dict(normalized(value)) | found
        elif value is not None:
            found[name] = _text(name, value)
    return tuple(sorted(found.items()))


def _text(name: str, value: Any) -> str:
    if name in DURATIONS:
        return str(require_between(f"{name} in storage_options, in seconds,", _seconds(value), 0.001))
    if name == "max_retries":
        return str(
            require_whole(f"{name} in storage_options", int(value) if str(value).isdecimal() else value, least=0)
        )
    if isinstance(value, Mapping):
        return json.dumps(dict(value), default=str)
    return str(value).lower() if str(value) in ("True", "False") else str(value)


def _seconds(duration: Any) -> Any:
    """From a timedelta, or from text such as "90", "500ms" or "1m 30s"."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, str) and re.fullmatch(f"(?:{_DURATION})+", duration):
        return sum(float(number) * _UNITS[unit or "s"] for number, unit in re.findall(_DURATION, duration))
    return duration


def azure_options(root: str, options: dict[str, str]) -> dict[str, str]:
    """With a connection string taken apart, and without the account if `root` names it: obstore takes it only once."""
    has_account = options.keys() - {*DURATIONS, "max_retries"} or "AZURE_STORAGE_ACCOUNT_NAME" in os.environ
    text = options.pop(
        "connection_string", "" if has_account else os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    )
    fields = dict(re.findall(r"(\w+)=([^;]*)", text))
    options = {name: fields[field] for field, name in _CONNECTION_STRING.items() if field in fields} | options
    if (account := re.search(r"@(\w+)", root)) and options.pop("account_name", account[1]) != account[1]:
        raise TrajframeError(f"{root} is in the account {account[1]}, and the options name another. Correct one.")
    return options


def google_options(options: dict[str, str]) -> dict[str, str]:
    """gcsfs's `token` is "anon", a key or a key's file. Its `project` is needed only to make buckets."""
    options.pop("project", None)
    if (token := options.pop("token", "google_default")) == "anon":
        return options | {"skip_signature": "true"}
    if token in ("google_default", "cloud"):
        return options
    return options | {"service_account_key" if token.startswith("{") else "application_credentials": token}
