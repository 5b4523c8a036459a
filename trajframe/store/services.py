"""The clients for object storage, web servers and the Hugging Face Hub: the only code that speaks to a network.

Their errors can quote requests, and so credentials. What is raised here names only the kind of failure.
"""

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, wraps
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from trajframe.errors import TrajframeError, import_extra

# A request gets this long, and as long again for each _BYTES_PER_PATIENCE that it moves.
_PATIENCE_SECONDS, _BYTES_PER_PATIENCE = 15, 4 * 2**20
_RETRIES = {"max_retries": 4, "retry_timeout": timedelta(seconds=20)}
_CLIENT_OPTIONS = ("allow_http", "allow_invalid_certificates", "connect_timeout", "proxy_url", "timeout", "user_agent")
# What fsspec calls the same options.
_OTHER_NAMES = {"key": "access_key_id", "secret": "secret_access_key", "anon": "skip_signature"}
_NO_ANSWER = re.compile(r"timed out|timeout|error sending request|connect|body error", re.IGNORECASE)

Options = tuple[tuple[str, str], ...]


class Stored(NamedTuple):
    """An object. `version` changes when its contents do, where the service tells."""

    key: str
    size: int
    version: str = ""


class ServiceFailure(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        self.cause, self.remedy = cause, remedy


class Service(Protocol):
    def find(self, key: str) -> Stored | None: ...
    def below(self, key: str, most: int | None = None) -> list[Stored]: ...
    def read(self, key: str, start: int, stop: int) -> bytes: ...


def frozen(options: Mapping[str, Any] | None) -> Options:
    if options is not None and not isinstance(options, Mapping):
        raise TrajframeError(f"storage_options must be a dict, not {type(options).__name__}.")
    return tuple(
        sorted(
            (str(key).lower(), str(x).lower() if isinstance(x, bool) else str(x)) for key, x in (options or {}).items()
        )
    )


@cache
def service(root: str, options: Options) -> Service:
    """`root` is a bucket, a web server or a repository."""
    if root.startswith("hf"):
        return Hub(root, dict(options))
    return (WebServer if root.startswith("http") else Bucket)(root, dict(options))


def _failure(error: Exception) -> ServiceFailure:
    text, name = str(error), type(error).__name__
    code = re.search(r"<Code>(\w+)</Code>", text) or re.search(r"\b([45]\d\d) (?:[A-Z][a-z]|Client|Server)", text)
    said = f" ({code[1]})" if code else ""
    if name == "UnknownConfigurationKeyError" and (key := re.search(r"'(\w+)'", text)):
        return ServiceFailure(f"{key[1]} is not one of its options", "Correct storage_options")
    if "NoSuchBucket" in text or "ContainerNotFound" in text:
        return ServiceFailure("there is no such bucket", "Make it, or check how it is spelt")
    if re.search(r"latest/api/token|metadata\.google|metadata/identity|computeMetadata", text):
        return ServiceFailure("no credentials were found", "Set them in the environment, or give storage_options")
    if re.search(r"PermissionDenied|Unauthenticated|Gated", name) or re.search(r"\b40[13] ", text):
        return ServiceFailure(f"access was refused{said}", "Check your credentials, and what they allow")
    if not code and (_NO_ANSWER.search(text) or _NO_ANSWER.search(name)):
        return ServiceFailure("the server does not answer", "Check the endpoint and the network, and try again")
    return ServiceFailure(f"the request failed{said or f' ({name})'}", "Check the address and the storage options")


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except TrajframeError:
        raise
    except Exception as error:  # each client has errors of its own
        raise _failure(error) from None


_Request = TypeVar("_Request", bound=Callable[..., Any])
# The process in which obstore started its threads.
_obstore_process: int | None = None


def _fork_safe(request: _Request) -> _Request:
    """A fork lacks obstore's threads, and would wait on them for ever. There, a new process makes the request."""

    @wraps(request)
    def ask(bucket: "Bucket", *args: Any, **kwargs: Any) -> Any:
        global _obstore_process
        _obstore_process = _obstore_process or os.getpid()
        if _obstore_process == os.getpid():
            return request(bucket, *args, **kwargs)
        with _asking():
            helper = subprocess.run(
                [sys.executable, "-P", "-c", f"import {__name__} as services; services._answer_request()"],
                input=pickle.dumps((bucket.address, request.__name__, args, kwargs)),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                capture_output=True,
                check=True,
                start_new_session=True,  # Ctrl-C must not stop an upload
            )
        if isinstance(answer := pickle.loads(helper.stdout), Exception):
            raise answer
        return answer

    return cast(_Request, ask)


def _answer_request() -> None:
    """The new process's side of `_fork_safe`."""
    address, name, args, kwargs = pickle.load(sys.stdin.buffer)
    try:
        answer = getattr(service(*address), name)(*args, **kwargs)
    except (ServiceFailure, TrajframeError) as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)


class Bucket:
    """S3, Google Cloud Storage or Azure, through obstore."""

    def __init__(self, root: str, options: dict[str, str]) -> None:
        self._obstore = import_extra("obstore", extra="remote", purpose="object storage")
        self.address, self._root, self._stores = (root, frozen(options)), root, dict[int, Any]()
        options = {_OTHER_NAMES.get(key, key).removeprefix("aws_"): value for key, value in options.items()}
        self._client = {"allow_http": "true"} | {key: options.pop(key) for key in _CLIENT_OPTIONS if key in options}
        self._retries = _RETRIES | (
            {"max_retries": int(options.pop("max_retries"))} if "max_retries" in options else {}
        )
        self._config: dict[str, Any] = options
        if root.startswith("s3") and _is_in_aws_profile(options):
            with _asking():
                self._config["credential_provider"] = _profile_credentials(options.pop("profile", None))

    def _store(self, size: int = 0) -> Any:
        seconds = _PATIENCE_SECONDS * 2 ** (size // _BYTES_PER_PATIENCE).bit_length()
        if seconds not in self._stores:
            client = {"timeout": f"{seconds}s"} | self._client
            self._stores[seconds] = self._obstore.store.from_url(
                self._root, client_options=client, retry_config=self._retries, **self._config
            )
        return self._stores[seconds]

    def _describe(self, key: str) -> Any:
        return self._store().head(key)

    @_fork_safe
    def find(self, key: str) -> Stored | None:
        with _asking():
            try:
                meta = self._describe(key)
            except (FileNotFoundError, self._obstore.exceptions.NotFoundError):
                return None
        return Stored(key, meta["size"], meta["e_tag"] or "")

    @_fork_safe
    def below(self, key: str, most: int | None = None) -> list[Stored]:
        with _asking():
            listed = islice(chain.from_iterable(self._store().list(key or None, chunk_size=most or 1000)), most)
            return [Stored(meta["path"], meta["size"], meta["e_tag"] or "") for meta in listed]

    @_fork_safe
    def read(self, key: str, start: int, stop: int) -> bytes:
        with _asking():
            return bytes(self._store(stop - start).get_range(key, start=start, end=stop))

    @_fork_safe
    def put(self, key: str, contents: bytes, *, replace: bool) -> bool:
        """Whether it was stored, which without `replace` it is only if the key is free. That is one atomic request."""
        with _asking():
            try:
                self._store(len(contents)).put(key, contents, mode="overwrite" if replace else "create")
            except (self._obstore.exceptions.AlreadyExistsError, self._obstore.exceptions.PreconditionError):
                return False
        return True

    @_fork_safe
    def delete(self, key: str) -> None:
        with _asking():
            self._store().delete(key)


def _is_in_aws_profile(options: Mapping[str, str]) -> bool:
    """obstore reads the environment and a machine's role, but not AWS's own files."""
    if {"access_key_id", "skip_signature"} & options.keys():
        return False
    if "profile" in options:
        return True
    files = ("credentials", "config")
    is_named = {"AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"} & os.environ.keys()
    is_there = is_named or any(Path(os.path.expanduser(f"~/.aws/{name}")).is_file() for name in files)  # noqa: PTH111
    return bool(is_there) and not {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & os.environ.keys()


def _profile_credentials(profile: str | None) -> Any:
    boto3 = import_extra("boto3", extra="remote", purpose="reading an AWS profile")
    from obstore.auth.boto3 import Boto3CredentialProvider

    if (session := boto3.Session(profile_name=profile)).get_credentials() is None:
        return None
    return Boto3CredentialProvider(session)


class WebServer(Bucket):
    """Single files. A server that cannot send part of one sends it whole, and the latest is kept."""

    _whole: tuple[str, bytes] = ("", b"")

    def _describe(self, key: str) -> Any:
        return self._store().get(key).meta  # a signed address may allow no HEAD

    @_fork_safe
    def below(self, key: str, most: int | None = None) -> list[Stored]:
        return []

    @_fork_safe
    def read(self, key: str, start: int, stop: int) -> bytes:
        if (whole := self._whole)[0] != key:
            try:
                return super().read(key, start, stop)
            except ServiceFailure as failure:
                if "does not answer" in failure.cause or (found := self.find(key)) is None:
                    raise
            with _asking():
                whole = self._whole = key, bytes(self._store(found.size).get(key).bytes())
        return whole[1][start:stop]


class Hub:
    """A repository on the Hugging Face Hub, through its own client."""

    def __init__(self, root: str, options: dict[str, str]) -> None:
        hub = import_extra("huggingface_hub", extra="remote", purpose="an hf:// address")
        self._files = hub.HfFileSystem(token=options.get("token"), endpoint=options.get("endpoint"))
        self._root = root.removeprefix("hf://")

    def find(self, key: str) -> Stored | None:
        with _asking():
            try:
                entry = self._files.info(f"{self._root}/{key}")
            except FileNotFoundError:
                return None
        return Stored(key, entry["size"], entry.get("blob_id") or "") if entry["type"] == "file" else None

    def below(self, key: str, most: int | None = None) -> list[Stored]:
        with _asking():
            try:
                entries = self._files.find(f"{self._root}/{key}".rstrip("/"), detail=True)
            except FileNotFoundError:
                return []
        depth = self._root.count("/") + 1
        found = [Stored(name.split("/", depth)[-1], x["size"], x.get("blob_id") or "") for name, x in entries.items()]
        return [each for each in found if each.key != key][:most]

    def read(self, key: str, start: int, stop: int) -> bytes:
        with _asking(), self._files.open(f"{self._root}/{key}", "rb", cache_type="none") as file:
            file.seek(start)
            return bytes(file.read(stop - start))
