"""Object storage, against S3 and Azure servers on loopback. A relay before S3 counts bytes, and can fall silent."""

import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gymnasium as gym
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import trajframe as tj
from tests.running import ROOT, WITH_TOY_ENVS, assert_sound, background, wait_until
from trajframe.store import aws, services
from trajframe.store.files import user_path

pytestmark = pytest.mark.cluster
SECRET, AZURE_KEY = "made-up-secret", "bWFkZS11cA=="


def serving(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_address[1]}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def listening(command, port, **arguments):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **arguments) as server:
        try:
            wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            yield
        finally:
            server.kill()


@pytest.fixture(scope="module")
def s3_port():
    port = free_port()
    with listening([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port):
        yield port


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, 64
    is_silent, fetched = False, 0

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self.target)) as server:
            threading.Thread(target=self.pump, args=(client, server, 0), daemon=True).start()
            self.pump(server, client, 1)

    def pump(self, source, sink, weight):
        with suppress(OSError):
            while data := source.recv(2**16):
                self.fetched += weight * len(data)
                if not self.is_silent:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


class Bucket:
    def __init__(self, name, relay):
        import boto3

        self.name, self.url, self.relay, self.endpoint = name, f"s3://{name}", relay, f"http://{serving(relay)}"
        self.options = {"aws_access_key_id": "made-up", "aws_secret_access_key": SECRET, "endpoint_url": self.endpoint}
        direct = self.options | {"endpoint_url": f"http://127.0.0.1:{relay.target}"}
        self.client = boto3.client("s3", region_name="us-east-1", **direct)
        self.client.create_bucket(Bucket=name)

    def listing(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def upload(self, folder, prefix):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.client.put_object(Bucket=self.name, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())

    def download(self, folder):
        for key in self.listing():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file(self.name, key, folder / key)
        return folder


@pytest.fixture
def bucket(s3_port, tmp_path, monkeypatch):
    """Its made-up credentials are in the environment, for this process and for commands."""
    with Relay(("127.0.0.1", 0), None) as relay:
        relay.target = s3_port
        made = Bucket(re.sub(r"[^a-z0-9]", "", tmp_path.name), relay)
        settings = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": made.endpoint}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setitem(WITH_TOY_ENVS, name, value)
        monkeypatch.chdir(tmp_path)
        services.service.cache_clear()
        yield made
        relay.shutdown()


def test_a_collected_run_is_the_local_one_and_a_query_fetches_only_its_columns(bucket, tmp_path, cli):
    arguments = ["collect", "--env", "CartPole-v1", "--steps", "200k", "--name", "a", "--out"]
    assert f"{bucket.url}/runs/a" in cli(*arguments, f"{bucket.url}/runs").stdout
    cli(*arguments, "local")
    assert all(key.endswith(".parquet") for key in bucket.listing()) and not (tmp_path / "s3:").exists()
    local = tj.read("local")
    assert_frame_equal(tj.read(f"{bucket.url}/runs"), local)
    everything, bucket.relay.fetched = bucket.relay.fetched, 0

    def query(steps):
        return steps.filter(pl.col("step") > 50).select("episode", "reward").collect()

    assert_frame_equal(query(tj.scan(f"{bucket.url}/runs/*/*.parquet")), query(local.lazy()))
    assert bucket.relay.fetched < everything / 10
    assert tj.scan(Path(f"{bucket.url}/runs")).select(pl.len()).collect().item() == local.height


def test_advantages_on_two_workers_read_and_write_there_and_can_be_finished(bucket, tmp_path, monkeypatch, cli):
    for module in ("writer", "write"):
        monkeypatch.setattr(f"trajframe.store.{module}.FILE_BYTES", 50_000)
    tj.write(tj.collect("CartPole-v1", n_steps=3000), f"{bucket.url}/runs", name="a")
    arguments = ["advantages", f"{bucket.url}/runs", "--out", f"{bucket.url}/more", "--gamma", 0.9, "--workers", 2]
    cli(*arguments)
    bucket.client.delete_object(Bucket=bucket.name, Key="more/a/part-000001.parquet")
    (summary,) = json.loads(cli(*arguments, "--json").stdout)["runs"]
    assert summary["files_kept"] == summary["files"] - 1 > 1 and summary["path"] == f"{bucket.url}/more/a"
    copy = bucket.download(tmp_path / "copy")
    assert_frame_equal(tj.read(copy / "more"), tj.read(tj.recompute(copy / "runs", "local", gamma=0.9)))
    assert "inside the input" in cli("advantages", bucket.url + "/runs", "--out", bucket.url + "/runs", status=2).stderr


def test_ray_workers_need_no_shared_disk(bucket, cli):
    pytest.importorskip("ray")
    on_ray = ["--workers", 2, "--backend", "ray"]
    collect = ["collect", "--env", "Pendulum-v1", "--steps", 4000, "--shared-disk", "--out", f"{bucket.url}/runs"]
    cli(*collect, *on_ray, env=WITH_TOY_ENVS)
    cli("advantages", f"{bucket.url}/runs", "--out", f"{bucket.url}/more", *on_ray, env=WITH_TOY_ENVS)
    assert_sound(steps := tj.read(f"{bucket.url}/more"))
    assert steps.height >= 4000 and all(key.endswith(".parquet") for key in bucket.listing())


def test_every_source_and_policy_may_be_there(bucket, cli):
    run = ROOT / "data" / "cartpole" / "lam95-s0"
    bucket.upload(run, "runs/lam95-s0")
    bucket.client.put_object(Bucket=bucket.name, Key="runs/", Body=b"")
    bucket.upload(run, "runs/_old/skipped")
    url = f"{bucket.url}/runs"
    for verb in (tj.runs, tj.metrics, tj.describe, tj.check, tj.compare):
        assert_frame_equal(verb(url), verb(run))
    assert tj.Policy.load(url).digest() == tj.Policy.load(run).digest()
    assert tj.replay(url, episode="best").steps == 500
    assert tj.collect("CartPole-v1", url, n_episodes=1, storage_options=bucket.options).height > 100
    assert json.loads(cli("evaluate", url, "--episodes", 2, "--json").stdout)["mean_return"] > 100
    cli("check", url, "--policy", url)
    cli("plot", url, "--out", "report.html")
    exported = tj.convert(url, f"{bucket.url}/export/steps.csv")
    assert tj.read(exported)["reward"].equals(tj.read(run)["reward"])
    assert tj.runs(tj.convert(f"{bucket.url}/export", f"{bucket.url}/again"))["steps"].equals(tj.runs(run)["steps"])


def test_the_recorder_takes_options_that_reach_no_file_or_message(bucket, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "wrong")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    with tj.Recorder(gym.make("Pendulum-v1"), bucket.url, storage_options=bucket.options) as env:
        env.reset()
        for tick in range(3):
            env.annotate(value=0.0)
            env.step(env.action_space.sample())
            env.log(kl=tick)
    assert tj.read(env.path).height == 3 and tj.metrics(env.path)["kl"].to_list() == [0, 1, 2]
    tj.convert(env.path, f"{bucket.url}/copy", storage_options=bucket.options)
    files = filter(Path.is_file, bucket.download(tmp_path / "copy").rglob("*"))
    assert not any(SECRET.encode() in path.read_bytes() for path in files) and SECRET not in repr(env.path)
    with pytest.raises(tj.TrajframeError, match="no such bucket"):
        tj.read("s3://absent/runs", storage_options=bucket.options)
    with pytest.raises(tj.TrajframeError, match="colour is not one of its options"):
        tj.read(bucket.url, storage_options=bucket.options | {"colour": SECRET})


@pytest.mark.parametrize("keys_are_in_the_environment", [False, True])
def test_a_profile_gives_its_keys_and_its_endpoint(bucket, tmp_path, monkeypatch, keys_are_in_the_environment):
    for name in (
        ["ENDPOINT_URL"] if keys_are_in_the_environment else ["ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"]
    ):
        monkeypatch.delenv(f"AWS_{name}")
    settings = "".join(f"{name} = {value}\n" for name, value in bucket.options.items())
    (tmp_path / "config").write_text(f"[profile lab]\n{settings}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert aws.with_profile({})["endpoint"] == bucket.endpoint
    tj.collect("Pendulum-v1", n_episodes=1, out=bucket.url, name="a", storage_options={"anon": False})
    assert bucket.listing() == ["a/part-000000.parquet"]
    with pytest.raises(tj.TrajframeError, match="no such AWS profile"):
        tj.read(bucket.url, storage_options={"profile": "absent", "endpoint": bucket.endpoint})


def test_a_given_endpoint_comes_before_the_environments(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1")
    options = {"key": "made-up", "secret": SECRET, "token": None, "client_kwargs": {"endpoint_url": bucket.endpoint}}
    assert user_path(f"{bucket.url}/a", options).create(b"1")


def test_a_key_is_taken_letter_for_letter(bucket):
    tj.collect("Pendulum-v1", n_episodes=1, out=(out := f"{bucket.url}/a b+c%20d#é"), name="a")
    assert bucket.listing() == ["a b+c%20d#é/a/part-000000.parquet"] and tj.read(out).height == 200


@pytest.fixture(scope="module")
def azurite_port(tmp_path_factory):
    if not (program := shutil.which("azurite-blob")):
        pytest.skip("needs azurite, from npm")
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port := free_port())]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"lab:{AZURE_KEY}"}
    with listening(command, port, env=environment, cwd=tmp_path_factory.mktemp("azurite")):
        yield port


@pytest.fixture
def container(azurite_port, tmp_path):
    """A new container's name, and the options for it."""
    from azure.storage.blob import BlobServiceClient

    text = f"AccountName=lab;AccountKey={AZURE_KEY};BlobEndpoint=http://127.0.0.1:{azurite_port}/lab;"
    BlobServiceClient.from_connection_string(text).create_container(name := re.sub(r"[^a-z0-9]", "", tmp_path.name))
    return name, {"connection_string": text}


def test_runs_are_stored_in_azure_and_read_by_each_kind_of_address(container):
    name, options = container
    steps = tj.collect("CartPole-v1", n_steps=5000, name="a")
    tj.collect("CartPole-v1", n_steps=5000, name="a", out=f"az://{name}/runs", storage_options=options)
    for source in (f"az://{name}/runs/*/*.parquet", f"abfss://{name}@lab.dfs.core.windows.net/runs"):
        assert_frame_equal(tj.read(source, storage_options=options), steps)
    with pytest.raises(tj.TrajframeError, match="already exists"):
        tj.write(steps, f"az://{name}/runs", storage_options=options)
    assert not user_path(f"az://{name}/runs/a/part-000000.parquet", options).create(b"other")
    with pytest.raises(tj.TrajframeError, match="no such bucket"):
        tj.read("az://absent/runs", storage_options=options)
    with pytest.raises(tj.TrajframeError, match="access was refused"):
        tj.read(f"az://{name}", storage_options=options | {"account_key": "d3Jvbmc="})


@pytest.mark.parametrize("kind", ["bucket", "container"])
def test_a_file_too_large_for_one_request_goes_in_parts_and_replaces_nothing(kind, request, tmp_path, monkeypatch):
    made = request.getfixturevalue(kind)
    folder = user_path(made.url) if kind == "bucket" else user_path(f"az://{made[0]}", made[1])
    monkeypatch.setattr(services, "MOST_REQUEST_BYTES", 1000)
    (first := tmp_path / "first").write_bytes(os.urandom(2**26 + 1))
    (second := tmp_path / "second").write_bytes(os.urandom(1001))
    assert (folder / "large").create(first) and not (folder / "large").create(second)
    assert (folder / "large").read_bytes() == first.read_bytes()
    assert (folder / "again").create(second) and (folder / "again").create(second)  # as after a lost answer
    assert [file.name for file in folder.files()] == ["again", "large"]
    if kind == "bucket":
        assert (folder / "large").head().version.endswith('-2"')
        assert "Uploads" not in made.client.list_multipart_uploads(Bucket=made.name)


def test_a_killed_writer_leaves_whole_files(bucket):
    with background("collect", "--env", "CartPole-v1", "--steps", "1e9", "--out", bucket.url) as process:
        wait_until(lambda: any(key.endswith(".parquet") for key in bucket.listing()))
        process.kill()
    assert_sound(tj.read(bucket.url))
    assert tj.runs(bucket.url)["status"].to_list() == ["unfinished"]


def test_of_several_writers_of_one_name_one_succeeds(bucket):
    def attempt(length):
        try:
            tj.write(pl.DataFrame({"reward": [1.0] * length, "done": False}), bucket.url, name="a")
        except tj.TrajframeError as error:
            return str(error)
        return length

    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(attempt, range(1, 5)), attempt(5)]
    assert [result for result in results if "already exists" not in str(result)] == [tj.read(bucket.url).height]
    assert bucket.listing() == ["a/part-000000.parquet"]


def test_a_listing_goes_past_a_thousand_keys(bucket, tmp_path):
    for number in range(1100):
        step = pl.DataFrame({"run": "a", "episode": number, "step": 0, "reward": number, "done": True})
        step.write_parquet(tmp_path / f"part-{number}.parquet")
    bucket.upload(tmp_path, "a")
    assert tj.scan(bucket.url).select("reward").collect()["reward"].to_list() == list(range(1100))


def test_when_the_server_stops_answering_the_rest_is_kept_here(bucket, tmp_path):
    options = bucket.options | {"timeout": "1s", "max_retries": 0}
    lazy = tj.collect("Pendulum-v1", n_episodes=30, out=f"{bucket.url}/old", storage_options=options)
    env = tj.Recorder(gym.make("Pendulum-v1"), f"{bucket.url}/runs", name="a", storage_options=options)
    env.reset()
    bucket.relay.is_silent = True
    for _ in range(200):
        env.step(env.action_space.sample())
    with pytest.raises(tj.TrajframeError, match=r"does not answer.* kept in ") as caught:
        env.close()
    for verb in (lazy.collect, partial(tj.read, bucket.url, storage_options=options)):
        with pytest.raises(tj.TrajframeError, match="does not answer"):
            verb()
    bucket.relay.is_silent = False
    kept = Path(re.search(r"kept in (\S+):", str(caught.value))[1])
    bucket.upload(kept, "runs/a")
    shutil.rmtree(kept)
    assert tj.runs(f"{bucket.url}/runs").select("steps", "status").rows() == [(200, "finished")]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_recorders_in_forked_lanes_store_their_runs(bucket):
    envs = gym.vector.AsyncVectorEnv([lambda: tj.Recorder(gym.make("Pendulum-v1"), bucket.url)] * 2, context="fork")
    envs.reset(seed=0)
    for _ in range(10):
        envs.step(envs.action_space.sample())
    envs.close()
    assert tj.runs(bucket.url).select("steps", "status").rows() == [(10, "finished")] * 2


@pytest.fixture
def website(tmp_path):
    """A plain web server, which cannot send part of a file."""
    quiet = type("Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(quiet, directory=tmp_path)) as server:
        yield serving(server)
        server.shutdown()


def test_a_web_address_is_read_and_its_signature_is_never_shown(website, tmp_path):
    steps = tj.collect("CartPole-v1", n_steps=5000, out=tmp_path, name="a b").collect()
    tj.convert(tmp_path / "a b", tmp_path / "steps.csv")
    assert_frame_equal(tj.read(f"http://{website}/a%20b/part-000000.parquet?signature={SECRET}"), steps)
    assert tj.read(f"http://{website}/steps.csv").height == steps.height
    with pytest.raises(tj.TrajframeError, match="no file is at") as caught:
        tj.read(f"http://me:{SECRET}@{website}/absent.parquet?signature={SECRET}")
    assert SECRET not in str(caught.value)


def test_a_hub_dataset_is_listed_and_read(tmp_path):
    """Against a mock of the Hub's routes."""
    steps = tj.collect("CartPole-v1", n_steps=5000, out=tmp_path / "runs", name="a").collect()
    data, name = (tmp_path / "runs/a/part-000000.parquet").read_bytes(), "runs/a/part-000000.parquet"
    entries = [{"type": "directory", "path": path, "oid": "1", "size": 0} for path in ("runs", "runs/a")]
    entries.append({"type": "file", "path": name, "oid": "2", "size": len(data)})

    class Routes(SimpleHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.replace("%2F", "/").partition("?")
            if path.endswith(f"/resolve/v1/{name}"):
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                body = data[first : last + 1]
            elif "/tree/v1" in path:
                inside = re.escape(path.partition("/tree/v1")[2].strip("/"))
                pattern = (f"{inside}/" if inside else "") + (".+" if "recursive=true" in query.lower() else "[^/]+")
                body = json.dumps([entry for entry in entries if re.fullmatch(pattern, entry["path"])]).encode()
            else:
                body = b'{"id": "lab/rollouts"}'
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Routes) as server:
        options = {"endpoint": f"http://{serving(server)}"}
        for place in ("", "/runs", "/**/*.parquet"):
            assert_frame_equal(tj.read(f"hf://datasets/lab/rollouts@v1{place}", storage_options=options), steps)
        server.shutdown()
