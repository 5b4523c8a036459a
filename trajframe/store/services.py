"""The clients for object storage, web servers and the Hugging Face Hub: the only code that speaks to a network.

Their errors can quote requests, and so credentials. What is raised here names only the kind of failure.
"""

import json
import os
import pickle
import re
import secrets
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, wraps
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from trajframe.errors import TrajframeError, import_extra
from trajframe.store import aws
from trajframe.store.storage_options import DURATIONS, Options, azure_options, google_options
from trajframe.workers.interrupts import beyond_ctrl_c

# What S3 and Azure take in one request.
MOST_REQUEST_BYTES = 5 * 10**9
# A request gets this long, and as long again for each _BYTES_PER_PATIENCE that it moves.
_PATIENCE_SECONDS, _BYTES_PER_PATIENCE = 15, 4 * 2**20
_RETRIES = 4
_CLIENT_OPTIONS = (*DURATIONS, "allow_http", "allow_invalid_certificates", "default_headers", "proxy_url", "user_agent")
_NO_ANSWER = re.compile(r"timed out|timeout|error sending request|connect|body error|ChunkedEncoding", re.IGNORECASE)
_EXPIRED = re.compile(r"ExpiredToken|TokenRetrievalError|SSOToken|(?:has|have|still|is) expired")
_OTHER_REGION = re.compile(r"redirect without LOCATION|PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocation")


class Stored(NamedTuple):
    """An object. `version` changes when its contents do, where the service tells."""

    key: str
    size: int
    version: str = ""


class ServiceFailure(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        self.cause, self.remedy = cause, remedy


class AccessRefused(ServiceFailure):
    """The credentials do not allow this request, though they may allow others."""


class Service(Protocol):
    def find(self, key: str) -> Stored | None: ...
    def is_folder(self, key: str) -> bool: ...
    def below(self, key: str, most: int | None = None) -> list[Stored]: ...
    def read(self, key: str, start: int, stop: int) -> bytes: ...


@cache
def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """For local copies. It lasts as long as the process, since a lazy query may read from it."""
    return tempfile.TemporaryDirectory(prefix="trajframe-copies-", ignore_cleanup_errors=True)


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
    if name == "ProfileNotFound":
        return ServiceFailure("there is no such AWS profile", "Check AWS_PROFILE, or the profile in storage_options")
    if _EXPIRED.search(f"{name} {text}"):
        return ServiceFailure("the credentials have expired", "Log in again or renew them, and try again")
    if _OTHER_REGION.search(text):
        return ServiceFailure("the bucket is in another region", "Set AWS_REGION, or the region in storage_options")
    if name == "SSLError" or "invalid peer certificate" in text:
        return ServiceFailure("the server's certificate is not trusted", "Set SSL_CERT_FILE to a file that trusts it")
    if re.search(r"PermissionDenied|Unauthenticated|Gated", name) or re.search(r"\b40[13] |\(AccessDenied", text):
        return AccessRefused(f"access was refused{said}", "Check your credentials, and what they allow")
    if not code and (_NO_ANSWER.search(text) or _NO_ANSWER.search(name)):
        return ServiceFailure("the server does not answer", "Check the endpoint and the network, and try again")
    return ServiceFailure(f"the request failed{said or f' ({name})'}", "Check the address and the storage options")


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except (TrajframeError, ServiceFailure):
        raise
    except Exception as error:  # each client has errors of its own
        raise _failure(error) from None


_Request = TypeVar("_Request", bound=Callable[..., Any])
# The process in which obstore started its threads.
_obstore_process: int | None = None


def _bucket_request(request: _Request) -> _Request:
    """A request that goes to its bucket's region, and fails only with a `ServiceFailure` or a `TrajframeError`.

    A fork lacks obstore's threads, and would wait on them for ever. There, a new process makes the request.
    """

    @wraps(request)
    def ask(bucket: "Bucket", *args: Any, **kwargs: Any) -> Any:
        global _obstore_process
        _obstore_process = _obstore_process or os.getpid()
        with _asking():
            if _obstore_process == os.getpid():
                return bucket.in_its_region(lambda: request(bucket, *args, **kwargs))
            helper = subprocess.run(
                [sys.executable, "-P", "-c", f"import {__name__} as services; services._answer_request()"],
                input=pickle.dumps((bucket.address, request.__name__, args, kwargs)),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                capture_output=True,
                check=True,
                **beyond_ctrl_c(),  # Ctrl-C must not stop an upload
            )
        if isinstance(answer := pickle.loads(helper.stdout), Exception):
            raise answer
        return answer

    return cast(_Request, ask)


def _answer_request() -> None:
    """The new process's side of `_bucket_request`."""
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
        self.address, self._root, self._stores = (root, tuple(options.items())), root, dict[object, Any]()
        self._scheme, _, self._name = root.partition("://")
        self._web, self._profile = WebServer(root, dict(options)), options.get("profile")
        client: dict[str, Any] = {key: options.pop(key) for key in _CLIENT_OPTIONS if key in options}
        client |= {key: timedelta(seconds=float(client[key])) for key in DURATIONS if key in client}
        client |= {key: json.loads(client[key]) for key in client.keys() & {"default_headers"}}
        self._client, retries = {"allow_http": "true"} | client, int(options.pop("max_retries", _RETRIES))
        self._retries = {"max_retries": retries, "retry_timeout": timedelta(seconds=20)}
        self._config: dict[str, Any]
        with _asking():
            if self._scheme == "s3":
                self._config = aws.with_profile(options)
            else:
                self._config = google_options(options) if self._scheme == "gs" else azure_options(root, options)

    def _store(self, size: int = 0) -> Any:
        seconds, config = _PATIENCE_SECONDS * 2 ** (size // _BYTES_PER_PATIENCE).bit_length(), self._config
        if (key := (seconds, config.get("region"))) not in self._stores:
            client = {"timeout": f"{seconds}s"} | self._client
            make, place = self._obstore.store.from_url, self._root
            if "aws_endpoint_url_s3" in config:  # which from_url refuses
                make, place = self._obstore.store.S3Store, self._name
            self._stores[key] = make(place, client_options=client, retry_config=self._retries, **config)
        return self._stores[key]

    def in_its_region(self, request: Callable[[], Any]) -> Any:
        """The result of `request`, which is made again if S3 says that the bucket is in another region."""
        try:
            return request()
        except Exception as error:
            # The answer to a HEAD has no body to say what was bad.
            if self._scheme != "s3" or not (_OTHER_REGION.search(str(error)) or "400 Bad Request" in str(error)):
                raise
            if not (region := self._web.header(aws.bucket_address(self._name, self._config), "x-amz-bucket-region")):
                raise
        self._config = self._config | {"region": region}
        return request()

    @_bucket_request
    def find(self, key: str) -> Stored | None:
        try:
            meta = self._store().head(key)
        except (FileNotFoundError, self._obstore.exceptions.NotFoundError):
            return None
        return Stored(key, meta["size"], meta["e_tag"] or "")

    def is_folder(self, key: str) -> bool:
        try:
            return bool(self.below(key, 1))
        except AccessRefused as refusal:  # many public buckets give out objects, and no listing
            with suppress(AccessRefused):
                if key and self.find(key) is not None:
                    return False
            remedy = f"{refusal.remedy}. If the bucket allows no listing, give each file's own address"
            raise AccessRefused(refusal.cause, remedy) from None

    @_bucket_request
    def below(self, key: str, most: int | None = None) -> list[Stored]:
        listed = islice(chain.from_iterable(self._store().list(key or None, chunk_size=most or 1000)), most)
        return [Stored(meta["path"], meta["size"], meta["e_tag"] or "") for meta in listed]

    @_bucket_request
    def read(self, key: str, start: int, stop: int) -> bytes:
        return bytes(self._store(stop - start).get_range(key, start=start, end=stop))

    @_bucket_request
    def put(self, key: str, contents: bytes | Path, *, replace: bool) -> bool:
        """Whether it was stored, which without `replace` it is only if the key is free. It appears all at once."""
        size = len(contents) if isinstance(contents, bytes) else contents.stat().st_size
        try:
            if replace or size <= MOST_REQUEST_BYTES or self._scheme == "gs" or isinstance(contents, bytes):
                self._store(size).put(key, contents, mode="overwrite" if replace else "create")
            elif self._scheme == "s3":
                return aws.create_in_parts(self._name, key, contents, self._config, self._profile)
            else:
                self._create_by_copy(key, contents, size)
        except (self._obstore.exceptions.AlreadyExistsError, self._obstore.exceptions.PreconditionError):
            return False
        return True

    def _create_by_copy(self, key: str, file: Path, size: int) -> None:
        """An upload in parts always replaces, but Azure's copy need not. That may go on after its answer."""
        folder, slash, _ = key.rpartition("/")
        store, hidden = self._store(size), f"{folder}{slash}.{secrets.token_hex(6)}.tmp"
        store.put(hidden, file, use_multipart=True, chunk_size=2**25)
        try:
            store.copy(hidden, key, overwrite=False)
            deadline = time.monotonic() + _PATIENCE_SECONDS + size / _BYTES_PER_PATIENCE
            while store.head(key)["size"] != size:
                if time.monotonic() > deadline:
                    raise ServiceFailure("the server did not finish its copy", "Delete the file, and try again")
                time.sleep(1)
        finally:
            store.delete(hidden)

    @_bucket_request
    def delete(self, key: str) -> None:
        self._store().delete(key)


class WebServer:
    """Single files, whose keys keep their escapes. A file that is only sent whole is kept in a temporary folder."""

    def __init__(self, root: str, options: dict[str, str]) -> None:
        self._server, _, self._query = root.partition("?")
        self._options, self._sessions, self._copies = options, dict[int, Any](), dict[str, Path]()

    def _ask(self, method: str, address: str, headers: dict[str, str]) -> Any:
        requests = import_extra("requests", extra="remote", purpose="a remote address")
        options, adapters = self._options, requests.adapters
        if (session := self._sessions.get(os.getpid())) is None:  # a fork must not share connections
            session = self._sessions[os.getpid()] = requests.Session()
            count, busy = int(options.get("max_retries", _RETRIES)), (429, 500, 502, 503, 504)
            retry = adapters.Retry(count, read=min(count, 1), backoff_factor=0.2, status_forcelist=busy)
            for scheme in ("http://", "https://"):
                session.mount(
                    scheme, adapters.HTTPAdapter(pool_maxsize=32, max_retries=retry.new(raise_on_status=False))
                )
        headers = json.loads(options.get("default_headers", "{}")) | headers
        timeout = float(options.get("timeout", _PATIENCE_SECONDS))
        return session.request(
            method,
            address,
            headers={"User-Agent": options.get("user_agent", "trajframe"), "Accept-Encoding": "identity"} | headers,
            timeout=(float(options.get("connect_timeout", timeout)), timeout),
            proxies={"all": options["proxy_url"]} if "proxy_url" in options else None,
            verify=options.get("allow_invalid_certificates") != "true"
            and (ssl.get_default_verify_paths().cafile or True),
            allow_redirects=method == "GET",
            stream=True,
        )

    def header(self, address: str, name: str) -> str | None:
        with self._ask("HEAD", address, {}) as answer:
            return cast(str | None, answer.headers.get(name))

    def _get(self, key: str, start: int, stop: int) -> Any:
        address = f"{self._server}/{key}?{self._query}".removesuffix("?")
        answer = self._ask("GET", address, {"Range": f"bytes={start}-{stop - 1}"})
        if answer.status_code == 416 or (answer.status_code == 206 and not _stated_size(answer)):
            answer.close()  # an empty file, or a part of one whose size is not told
            return self._ask("GET", address, {})
        return answer

    def _keep(self, key: str, answer: Any) -> Path:
        with tempfile.NamedTemporaryFile(dir=scratch_folder().name, delete=False) as file:
            file.writelines(answer.iter_content(2**20))
        self._copies[key] = Path(file.name)
        return Path(file.name)

    def find(self, key: str) -> Stored | None:
        with _asking(), self._get(key, 0, 1) as answer:  # a signed address may allow no HEAD
            if answer.status_code in (404, 410):
                return None
            answer.raise_for_status()
            if outdated := self._copies.pop(key, None):
                outdated.unlink(missing_ok=True)
            size = _stated_size(answer) or self._keep(key, answer).stat().st_size
            return Stored(key, size, answer.headers.get("ETag") or answer.headers.get("Last-Modified", ""))

    def is_folder(self, key: str) -> bool:
        return False

    def below(self, key: str, most: int | None = None) -> list[Stored]:
        return []

    def read(self, key: str, start: int, stop: int) -> bytes:
        if (copy := self._copies.get(key)) is None or not copy.exists():
            with _asking(), self._get(key, start, stop) as answer:
                answer.raise_for_status()
                if answer.status_code == 206:
                    return bytes(answer.content)
                copy = self._keep(key, answer)
        with copy.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)


def _stated_size(answer: Any) -> int | None:
    """The size of the whole file, if the headers tell. Those of a compressed answer do not."""
    size = answer.headers.get("Content-Range" if answer.status_code == 206 else "Content-Length", "").rpartition("/")[2]
    return int(size) if size.isdecimal() and answer.headers.get("Content-Encoding", "identity") == "identity" else None


class Hub:
    """A repository on the Hugging Face Hub, through its own client."""

    def __init__(self, root: str, options: dict[str, str]) -> None:
        self._hub = import_extra("huggingface_hub", extra="remote", purpose="an hf:// address")
        self._root, self._endpoint, token = root.removeprefix("hf://"), options.get("endpoint"), options.get("token")
        self._token = {"true": True, "false": False}.get(token or "", token)
        self._refreshed()

    def _refreshed(self) -> Any:
        """A new client, since each remembers its listings for good. Reading uses the latest."""
        self._files = self._hub.HfFileSystem(token=self._token, endpoint=self._endpoint, skip_instance_cache=True)
        return self._files

    def find(self, key: str) -> Stored | None:
        with _asking(), suppress(FileNotFoundError):
            if (entry := self._refreshed().info(f"{self._root}/{key}"))["type"] == "file":
                return Stored(key, entry["size"], entry.get("blob_id") or "")
        return None

    def is_folder(self, key: str) -> bool:
        path = f"{self._root}/{key}".rstrip("/")
        with _asking(), suppress(FileNotFoundError):
            return any(name != path for name in self._refreshed().ls(path, detail=False))
        return False

    def below(self, key: str, most: int | None = None) -> list[Stored]:
        entries = {}
        with _asking(), suppress(FileNotFoundError):
            entries = self._refreshed().find(f"{self._root}/{key}".rstrip("/"), detail=True)
        depth = self._root.count("/") + 1
        found = [Stored(name.split("/", depth)[-1], x["size"], x.get("blob_id") or "") for name, x in entries.items()]
        return [each for each in found if each.key != key][:most]

    def read(self, key: str, start: int, stop: int) -> bytes:
        with _asking(), self._files.open(f"{self._root}/{key}", "rb", cache_type="none") as file:
            file.seek(start)
            return bytes(file.read(stop - start))
