"""What S3 needs beyond obstore: AWS's profiles, a bucket's region, and a large upload that replaces nothing."""

import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from trajframe.errors import TrajframeError, import_extra

# botocore knows when credentials expire and renews them, so obstore is to keep none for long.
_CREDENTIALS_TTL = timedelta(minutes=1)
_UPLOAD_ARGUMENTS = {"server_side_encryption": "ServerSideEncryption", "sse_kms_key_id": "SSEKMSKeyId"}


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """obstore's `config`, over what it reads from the environment."""
    found = {name[4:].lower(): value for name, value in os.environ.items() if name.startswith("AWS_")}
    endpoint = found.get("endpoint_url_s3") or found.get("endpoint_url") or found.get("endpoint")
    return found | {"endpoint": endpoint} | dict(config)


def _session(profile: str | None) -> Any:
    return import_extra("boto3", extra="remote", purpose="an AWS profile").Session(profile_name=profile)


def with_profile(options: Mapping[str, str]) -> dict[str, Any]:
    """obstore's configuration. It reads the environment and a machine's role, but not AWS's own files."""
    config: dict[str, Any] = dict(options)
    profile, settings = config.pop("profile", None), _settings(config)
    if "endpoint" in config and "endpoint_url_s3" in settings:  # which obstore would put first
        config["aws_endpoint_url_s3"] = config["endpoint"]
    files = (Path(os.path.expanduser(f"~/.aws/{name}")) for name in ("credentials", "config"))  # noqa: PTH111
    is_there = {"profile", "shared_credentials_file", "config_file"} & settings.keys() or any(map(Path.is_file, files))
    if profile is None and (_says_who(options) or not is_there):
        return config
    from botocore import UNSIGNED
    from botocore.config import Config
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = _session(profile)
    if not settings["endpoint"]:
        own, usual = (
            session.client("s3", config=Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=ignore))
            for ignore in (None, True)
        )
        config |= {} if own.meta.endpoint_url == usual.meta.endpoint_url else {"endpoint": own.meta.endpoint_url}
    if region := settings.get("region") or session.region_name:
        config["region"] = region
    if not _says_who(options if profile else settings) and session.get_credentials() is not None:
        config["credential_provider"] = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)
    return config


def _says_who(settings: Mapping[str, str]) -> bool:
    return "access_key_id" in settings or _is_on(settings, "skip_signature")


def _is_on(settings: Mapping[str, str], name: str) -> bool:
    return settings.get(name, "false").lower() not in ("false", "0", "no", "n", "off", "")


def bucket_address(bucket: str, config: Mapping[str, Any]) -> str:
    """Where a request for the bucket itself goes. Any answer from there tells the bucket's region."""
    settings = _settings(config)
    if settings["endpoint"] and _is_on(settings, "virtual_hosted_style_request"):
        return str(settings["endpoint"])
    return f"{(settings['endpoint'] or 'https://s3.amazonaws.com').rstrip('/')}/{bucket}"


def create_in_parts(bucket: str, key: str, file: Path, config: Mapping[str, Any], profile: str | None) -> bool:
    """Upload `file` unless `key` is taken when its last part is there. obstore's own parts always replace."""
    from boto3.s3.transfer import TransferConfig
    from botocore.exceptions import ClientError

    settings = _settings(config)
    for name in ("sse_customer_key_base64", "virtual_hosted_style_request", "skip_signature"):
        if _is_on(settings, name):
            raise TrajframeError(f"a file of over 5 GB cannot be uploaded with {name}. Write it here, and copy it.")
    keys = {f"aws_{name}": config.get(name) for name in ("access_key_id", "secret_access_key")}
    keys["aws_session_token"] = config.get("session_token") or config.get("token")
    client = _session(profile).client("s3", settings.get("region"), endpoint_url=settings["endpoint"], **keys)
    client.meta.events.register(
        "before-parameter-build.s3.CompleteMultipartUpload", lambda params, **_: params.update(IfNoneMatch="*")
    )
    arguments = {theirs: settings[name] for name, theirs in _UPLOAD_ARGUMENTS.items() if name in settings}
    arguments |= {"RequestPayer": "requester"} if _is_on(settings, "request_payer") else {}
    # Its threads are a pool, which Python refuses once the main thread has ended.
    transfer = TransferConfig(1, multipart_chunksize=2**26, use_threads=False, preferred_transfer_client="classic")
    try:
        with file.open("rb") as stream:
            client.upload_fileobj(stream, bucket, key, arguments, Config=transfer)
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] in (409, 412):
            return False
        raise
    return True
