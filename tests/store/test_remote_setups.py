"""Buckets, web servers and the Hub as people set them up, each played by a small server on loopback."""

import gzip
import json
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import trajframe as tj
from trajframe.store.files import user_path

pytestmark = [pytest.mark.cluster, pytest.mark.filterwarnings("ignore::trajframe.errors.TrajframeNote")]
CSV = b"state,action,reward,done\n0,1,1.0,0\n1,0,1.0,1\n"
KEYS = {"access_key_id": "made-up", "secret_access_key": "made-up"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body, headers = self.server.answer(self)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    """Takes a function from a request to its status, body and headers, and gives the server's address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def start(answer):
            server.answer = answer
            return f"http://127.0.0.1:{server.server_port}"

        yield start
        server.shutdown()


def an_object(request, data=CSV):
    if "list-type" in request.path:
        return 200, b"<ListBucketResult></ListBucketResult>", {}
    stamps = {"ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"}
    if "Range" not in request.headers:
        return 200, data, stamps
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    return 206, data[first : last + 1], stamps | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}


def an_error(status, code, **headers):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), headers


def test_a_bucket_that_allows_no_listing_gives_its_objects(serve):
    endpoint = serve(
        lambda request: an_object(request) if request.path == "/b/a.csv" else an_error(403, "AccessDenied")
    )
    options = {"endpoint": endpoint, "anon": True}
    assert tj.read("s3://b/a.csv", storage_options=options).height == 2
    with pytest.raises(tj.TrajframeError, match="each file's own address"):
        tj.read("s3://b/*.csv", storage_options=options)


@pytest.mark.parametrize("refusal", [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")])
def test_a_bucket_is_followed_to_its_region(serve, refusal):
    def answer(request):
        return an_object(request) if "/eu-west-1/" in request.headers.get("Authorization", "") else moved

    moved = an_error(*refusal, **{"x-amz-bucket-region": "eu-west-1"})
    assert tj.read("s3://b/a.csv", storage_options=KEYS | {"endpoint": serve(answer)}).height == 2
    moved = an_error(*refusal)
    with pytest.raises(tj.TrajframeError, match="another region"):
        tj.read("s3://other/a.csv", storage_options=KEYS | {"endpoint": serve(answer)})


@pytest.mark.parametrize("kind", ["process", "file"])
def test_renewed_credentials_are_used(serve, tmp_path, monkeypatch, kind):
    def renew(token):
        expiry = (datetime.now(UTC) + timedelta(minutes=2)).isoformat()
        given = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": token, "Expiration": expiry}
        (tmp_path / "give.py").write_text(f"print({json.dumps(given)!r})")
        by_process = f"credential_process = {sys.executable} {tmp_path / 'give.py'}"
        in_file = f"aws_access_key_id = a\naws_secret_access_key = b\naws_session_token = {token}"
        (tmp_path / "config").write_text(f"[profile lab]\n{by_process if kind == 'process' else in_file}\n")

    def answer(request):
        return an_object(request) if request.headers["x-amz-security-token"] == valid else an_error(400, "ExpiredToken")

    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    options = {"endpoint": serve(answer), "profile": "lab"}
    renew(valid := "first")
    assert tj.read("s3://b/a.csv", storage_options=options).height == 2
    renew(valid := "second")
    time.sleep(0.2)  # obstore asks for credentials at most ten times a second
    if kind == "file":
        with pytest.raises(tj.TrajframeError, match="have expired"):
            tj.read("s3://b/a.csv", storage_options=options)
    assert tj.read("s3://b/a.csv", storage_options=options).height == 2


@pytest.mark.parametrize("timeout", [60, 1.5, "60", "1m 30s", timedelta(minutes=1)])
def test_the_usual_values_of_options_are_taken(serve, timeout):
    address = serve(
        lambda request: an_error(403, "X") if request.headers["x-amz-security-token"] else an_object(request)
    )
    options = KEYS | {"endpoint": address, "session_token": None, "timeout": timeout, "max_retries": 1}
    assert tj.read(["s3://b/a.csv", f"{address}/b.csv"], storage_options=options).height == 4


@pytest.mark.parametrize("path", ["/refs%2Fconvert%2Fparquet/a.csv", "/ppo%2Bgae.csv?key=a%2Fb%3D", "/..%2F..%2Fa.csv"])
def test_a_web_address_keeps_its_escapes(serve, path):
    site = serve(lambda request: an_object(request) if request.path == path else an_error(404, ""))
    assert tj.read(site + path).height == 2
    assert "/" not in user_path(site + path).name


@pytest.mark.parametrize("headers", [{}, {"Content-Length": None}, {"Content-Encoding": "gzip"}])
def test_a_file_that_is_sent_whole_is_read_anew_when_it_has_changed(serve, headers):
    site = serve(lambda _: (200, gzip.compress(data) if "Content-Encoding" in headers else data, headers))
    for reward in (1, 2):
        data = CSV.replace(b"1.0", b"%d.0" % reward)
        assert tj.read(f"{site}/a.csv")["reward"].to_list() == [reward] * 2


def test_a_download_that_breaks_off_is_an_error(serve):
    site = serve(lambda _: (200, CSV, {"Content-Length": len(CSV) + 10}))
    with pytest.raises(tj.TrajframeError, match="does not answer"):
        tj.read(f"{site}/a.csv")


def test_a_web_server_is_sent_the_given_headers(serve):
    site = serve(lambda request: an_object(request) if request.headers["Authorization"] == "me" else an_error(401, ""))
    assert tj.read(f"{site}/a.csv", storage_options={"headers": {"Authorization": "me"}}).height == 2
    with pytest.raises(tj.TrajframeError, match="access was refused"):
        tj.read(f"{site}/a.csv")


def test_a_hub_dataset_is_read_as_it_is_now_and_with_no_token_if_asked(serve, monkeypatch):
    def answer(request):
        tokens.add(request.headers["Authorization"])
        if "/resolve/" in request.path:
            return an_object(request, files[request.path.rpartition("/")[2]])
        if "/tree/main/" in request.path:  # a file has no tree
            return 404, b"{}", {"X-Error-Code": "EntryNotFound"}
        listing = [{"type": "file", "path": name, "oid": str(hash(x)), "size": len(x)} for name, x in files.items()]
        return 200, json.dumps(listing if "/tree/" in request.path else {"id": "lab/steps"}).encode(), {}

    monkeypatch.setenv("HF_TOKEN", "made-up")
    files, tokens, options = {"a.csv": CSV}, set(), {"endpoint": serve(answer), "token": False}
    assert tj.read("hf://datasets/lab/steps", storage_options=options).height == 2
    files |= {"a.csv": CSV + b"0,1,1.0,1\n", "b.csv": CSV}
    assert tj.read("hf://datasets/lab/steps/a.csv", storage_options=options).height == 3
    assert tj.read("hf://datasets/lab/steps", storage_options=options).height == 5
    assert tokens == {None}
