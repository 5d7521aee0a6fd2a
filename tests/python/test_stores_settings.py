"""URLs, credentials and settings; web servers; and mocks of Google's and Azure's stores."""

import base64
import json
import os
import pickle
import re
import shutil
import ssl
import subprocess
import sys
import traceback
from pathlib import Path

import loopback_http
import pulseloco
import pytest
import s3_server
from buckets import command, ends_with, entry, finish, model, publish, pulls, python, same
from loopback_http import Reply
from pulseloco import sync

HIDDEN = "hunter2hunter2"


def failure(kind, call, *arguments):
    """Return an exception's message, having checked all that a log could show of it."""
    with pytest.raises(kind) as caught:
        call(*arguments)
    error = caught.value
    shown = "".join(traceback.format_exception(error)) + repr(error)
    assert error.__context__ is None and "\n" not in str(error)
    assert not [each for each in (HIDDEN, s3_server.SECRET, s3_server.KEY_ID) if each in shown]
    return str(error)


@pytest.fixture
def every_cloud(no_cloud, monkeypatch, tmp_path):
    """A server that has nothing, and stands in for each cloud's store and metadata service."""
    with loopback_http.Server(lambda _: Reply(404)) as server:
        account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
        account |= {"gcs_base_url": server.url, "disable_oauth": True}
        settings = s3_server.Server(server.server_port).environment() | {
            "HOME": str(tmp_path),
            "AWS_METADATA_ENDPOINT": server.url,
            "GOOGLE_BASE_URL": server.url,
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
            "GCE_METADATA_HOST": server.host,
            "GCE_METADATA_IP": server.host,
            "AZURE_STORAGE_ENDPOINT": f"{server.url}/account",
            "AZURE_STORAGE_ACCOUNT_NAME": "account",
            "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"made up").decode(),
            "AZURE_MSI_ENDPOINT": server.url,
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield server


def test_obstore_is_imported_only_for_a_url(tmp_path):
    code = "publish(url, [0]); print('obstore' in sys.modules)"
    assert finish(python(code, tmp_path)) == (0, "False\n", "")


@pytest.mark.parametrize(
    "url",
    [
        f"ftp://user:{HIDDEN}@SERVER/run",
        f"{HIDDEN}://run",
        f"s3://key:{HIDDEN}@bucket/run",
        f"S3://key:a/{HIDDEN}@bucket/run",
        f"az://container/run?sig={HIDDEN}",
        f"gs://bucket/../{HIDDEN}",
        f"s3:///{HIDDEN}",
        f"s3://bucket/{HIDDEN}\0",
        f"http://user:a/{HIDDEN}@SERVER/run",
        f"http://SERVER/{HIDDEN}@SERVER/run",
        f"http://SERVER?{HIDDEN}@SERVER/run",
        f"http://SERVER#{HIDDEN}@SERVER/run",
        f"file://user:{HIDDEN}@localhost/run",
        *(f"{start}http://user:{HIDDEN}@SERVER/run" for start in ' \t\n"<\ufeff\xa0'),
        *(
            f"{start}user:{HIDDEN}@SERVER/run"
            for start in ("", "//", "://", "http:", "http:/", "http//", "http ://", "http:\\\\")
        ),
        *(Path(f"{scheme}://bucket") / HIDDEN for scheme in ("s3", "gs", "az", "https", "hf")),
        Path(f"file:///{HIDDEN}"),
        f"SERVER/run?X-Amz-Signature={HIDDEN}",
        Path("/folder") / f"S3://bucket/{HIDDEN}",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(every_cloud, monkeypatch, tmp_path, url):
    url = type(url)(str(url).replace("SERVER", every_cloud.host))
    monkeypatch.chdir(tmp_path)
    for call, *arguments in (
        (sync.Publisher,),
        (sync.Follower, model(0)),
        (sync.pull, model(0)),
        (sync.latest,),
        (sync.prune, 1),
        (sync.Patch.load,),
        (sync.diff(None, model(0)).save,),
    ):
        assert "URL" in failure(pulseloco.ArgumentError, call, url, *arguments)
    assert not os.listdir() and not every_cloud.requests


@pytest.mark.parametrize("name", ["run:1", "12:30:00/run", "me@host/run", "s3/run"])
def test_an_odd_path_is_no_url(monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)
    publish(name, [0])
    assert pulls(tmp_path / name, model(0))


def test_the_command_quotes_no_misplaced_url(web, tmp_path):
    url = f"http://user:{HIDDEN}@{web.host}/chain"
    for arguments in (
        ["inspect", f"s3://key:{HIDDEN}@bucket"],
        ["pull", tmp_path, url],
        ["publish", tmp_path, tmp_path, f"--base={url}"],
        ["pull", f"--chain={url}"],
        ["pull", f" {url}", tmp_path],
        ["publish", Path(url), tmp_path],
        ["publish", tmp_path, tmp_path, f"--base={Path(url)}"],
    ):
        text = command(*arguments, status=2)
        assert "URL" in text and HIDDEN not in text


def test_a_missing_bucket_or_a_refused_key_is_an_error(bucket, monkeypatch):
    publish(bucket.url, [0])
    assert "NoSuchBucket" in failure(pulseloco.FileError, sync.latest, "s3://absent/chain")
    assert "NoSuchBucket" in command("inspect", "s3://absent/chain", status=6)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", HIDDEN)
    assert failure(pulseloco.FileError, sync.latest, bucket.url) == (
        f"cannot read {bucket.url}/.recent: HTTP 403 SignatureDoesNotMatch; check the credentials "
        "and their permissions"
    )


def test_new_keys_reach_a_publisher_that_exists(bucket, monkeypatch):
    publisher = sync.Publisher(bucket.url)
    publisher.publish(model(0))
    with monkeypatch.context() as reader:
        reader.setenv("AWS_ACCESS_KEY_ID", s3_server.READER_KEY_ID)
        reader.setenv("AWS_SECRET_ACCESS_KEY", s3_server.READER_SECRET)
        assert pulls(bucket.url, model(0))
        assert "403 AccessDenied" in failure(pulseloco.FileError, publisher.publish, model(1))
    assert publisher.publish(model(1)).patches == 1


@pytest.mark.parametrize("place", ["body", "code", "header", "listing"])
def test_a_secret_that_the_server_echoes_is_not_shown(bucket, monkeypatch, place):
    token = "MadeUpSessionToken"
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)

    def echo(request):
        headers = f"{request.headers} {s3_server.SECRET}"
        if place == "listing" and "list-type" not in request.query:
            return Reply(404)
        return {
            "body": Reply(400, f"<Error><Message>{headers}</Message></Error>".encode()),
            "code": Reply(403, f"<Error><Code>{token}</Code></Error>".encode()),
            "header": Reply(206, b"x", {"content-range": headers}),
            "listing": Reply(200, f"<a><Contents><Size>{headers}</Size></Contents></a>".encode()),
        }[place]

    bucket.proxy.backend = echo
    message = failure(pulseloco.FileError, sync.latest, bucket.url)
    assert token not in message and "Signature" not in message


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("PULSELOCO_STORE_TIMEOUT", "soon", "PULSELOCO_STORE_TIMEOUT must be"),
        ("AWS_ENDPOINT_URL", f" http://user:{HIDDEN}@", "its endpoint must be"),
        ("AWS_CA_BUNDLE", "/absent", "AWS_CA_BUNDLE names"),
        ("AWS_SKIP_SIGNATURE", HIDDEN, "failed to parse"),
    ],
)
def test_a_bad_setting_is_refused(bucket, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    assert cause in failure(pulseloco.ArgumentError, sync.latest, bucket.url)


def test_missing_credentials_are_named(bucket, monkeypatch):
    """The proxy stands in for the metadata service."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    bucket.proxy.backend = lambda _: Reply(404)
    assert "cannot get credentials" in failure(pulseloco.FileError, sync.latest, bucket.url)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setitem(sys.modules, "boto3", None)
    assert "pip install boto3" in failure(pulseloco.ArgumentError, sync.latest, bucket.url)


def test_a_profile_gives_keys_region_and_endpoint(bucket, monkeypatch, tmp_path):
    pytest.importorskip("boto3")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    (tmp_path / "config").write_text(
        f"[profile lab]\nregion = eu-west-3\nendpoint_url = {bucket.proxy.url}\n"
    )
    keys = f"[lab]\naws_access_key_id = {s3_server.KEY_ID}\naws_secret_access_key = "
    (tmp_path / "credentials").write_text(keys + HIDDEN)
    os.utime(tmp_path / "credentials", (0, 0))
    assert "SignatureDoesNotMatch" in failure(pulseloco.FileError, sync.latest, bucket.url)
    (tmp_path / "credentials").write_text(keys + s3_server.SECRET)
    publish(bucket.url, [0])
    assert "/eu-west-3/s3/" in bucket.proxy.requests[-1].headers["authorization"]

    monkeypatch.delenv("AWS_ENDPOINT_URL")
    clients = pulseloco._storage.clients.Clients(pulseloco._storage.urls.parse(bucket.url))
    assert clients.client().config["endpoint"] == bucket.proxy.url
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "could not be found" in failure(pulseloco.ArgumentError, sync.Publisher, bucket.url)


def test_keys_in_the_environment_leave_a_profile_its_region_and_endpoint(
    bucket, monkeypatch, tmp_path
):
    pytest.importorskip("boto3")
    (tmp_path / "config").write_text(
        f"[default]\nregion = eu-west-3\nendpoint_url = {bucket.proxy.url}\n"
        f"aws_access_key_id = other\naws_secret_access_key = {HIDDEN}\n"
    )
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Before any request, which would otherwise go to Amazon.
    clients = pulseloco._storage.clients.Clients(pulseloco._storage.urls.parse(bucket.url))
    assert clients.client().config["endpoint"] == bucket.proxy.url
    publish(bucket.url, [0])
    signature = bucket.proxy.requests[-1].headers["authorization"]
    assert "/eu-west-3/s3/" in signature and s3_server.KEY_ID in signature

    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.proxy.url)
    assert "pip install boto3" in failure(pulseloco.ArgumentError, sync.latest, bucket.url)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    assert sync.latest(bucket.url) == 0


@pytest.fixture
def web(no_cloud, tmp_path):
    publish(tmp_path / "chain", range(3))
    with loopback_http.Server(loopback_http.files_in(tmp_path)) as server:
        yield server


def test_a_directory_is_served_over_http(web, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.SECRET)
    url, weights = f"{web.url}/chain/", model(1)
    assert sync.pull(url, weights).patches == 1 and same(weights, model(2))
    publish(tmp_path / "chain", [3])
    command("pull", url, tmp_path / "m.safetensors")
    assert ends_with(tmp_path / "m.safetensors", model(3))
    assert "from step 0 to step 3" in command("verify", url)
    assert "read-only" in failure(pulseloco.ArgumentError, sync.Publisher(url).publish, model(4))
    assert "read-only" in failure(pulseloco.ArgumentError, sync.prune, url, 1)
    assert {(each.method, each.headers.get("authorization")) for each in web.requests} == {
        ("GET", None)
    }


def test_a_web_server_needs_the_file_of_recent_entries(web, tmp_path):
    recent = tmp_path / "chain/.recent"
    recent.write_bytes(bytes(80))
    assert "damaged" in failure(pulseloco.CorruptError, sync.latest, f"{web.url}/chain")
    recent.unlink()
    with pytest.raises(pulseloco.NotFoundError, match=".recent is not served"):
        sync.pull(f"{web.url}/chain", model(0))


def test_a_server_without_ranges_is_named(web):
    files = web.backend
    web.backend = lambda request: files(loopback_http.Request("GET", request.target, {}, b""))
    message = failure(pulseloco.FileError, sync.pull, f"{web.url}/chain", model(0))
    assert "does not support range requests" in message


def test_a_login_and_a_token_are_sent_and_not_shown(web):
    files, login = web.backend, "Basic " + base64.b64encode(f"me:p@/{HIDDEN}".encode()).decode()

    def guarded(request):
        if (request.headers.get("authorization"), request.query) == (login, {"t": f"+{HIDDEN}"}):
            return files(request)
        return Reply(401, f"{request} {request.headers}".encode())

    web.backend = guarded
    url = f"http://me:p%40%2F{HIDDEN}@{web.host}/chain?t=%2B{HIDDEN}"
    follower = sync.Follower(url, model(0))
    assert "HTTP 401" in failure(pulseloco.FileError, sync.latest, url + "x")
    for each in (follower, pickle.loads(pickle.dumps(follower))):
        assert each.prepare().step == 2 and HIDDEN not in repr(vars(each))
    assert "no step 9" in failure(pulseloco.NotFoundError, sync.pull, url, model(0), 9)
    assert command("verify", url) == f"{web.url}/chain is whole, from step 0 to step 2\n"
    assert HIDDEN not in command("verify", url + "x", status=6)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_checks_the_certificate(no_cloud, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *extensions.split(), *files], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    publish(tmp_path / "chain", range(2))
    with loopback_http.Server(loopback_http.files_in(tmp_path), tls) as server:
        with monkeypatch.context() as hurried:
            hurried.setenv("PULSELOCO_STORE_TIMEOUT", "1.5")
            message = failure(pulseloco.FileError, sync.latest, f"{server.url}/chain")
        assert "InvalidCertificate" in message
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert pulls(f"{server.url}/chain", model(1))


class Mock:
    """Just enough of Google's XML API, or of Azure's, for small objects. It checks no signature."""

    def __init__(self, scheme):
        self.scheme, self.objects = scheme, {}

    def listing(self, query):
        start = query.get("start-after") or query.get("startFrom") or query["prefix"]
        names = sorted(name for name in self.objects if name >= start)
        if self.scheme == "gs":
            item = "<Contents><Key>{}</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z"
            item += "</LastModified></Contents>"
            return f"<ListBucketResult>{''.join(map(item.format, names))}</ListBucketResult>"
        item = "<Blob><Name>{}</Name><Properties><Last-Modified>Thu, 01 Jan 2026 00:00:00 GMT"
        item += "</Last-Modified><Content-Length>1</Content-Length><Content-Type>a/b</Content-Type>"
        blobs = "".join(map((item + "</Properties></Blob>").format, names))
        return f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>"

    def delete_batch(self, request):
        path = re.search(rb"DELETE (\S+)", request.body)[1].decode()
        name = loopback_http.Request("DELETE", path, {}, b"").path.partition("/box/")[2]
        self.objects.pop(name, None)
        part = "Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 202 Accepted\r\n"
        body = f"--end\r\n{part}x-ms-version: 1\r\n\r\n--end--\r\n"
        return Reply(202, body.encode(), {"content-type": "multipart/mixed; boundary=end"})

    def __call__(self, request):
        name = request.path.partition("/box/")[2]
        if request.query.get("comp") == "batch":
            return self.delete_batch(request)
        if not name:
            return Reply(200, self.listing(request.query).encode())
        if request.method == "PUT":
            if self.scheme == "gs":
                is_conditional = request.headers.get("x-goog-if-generation-match") == "0"
            else:
                is_conditional = request.headers.get("if-none-match") == "*"
            if is_conditional and name in self.objects:
                return Reply(412 if self.scheme == "gs" else 409)
            self.objects[name] = request.body
            return Reply(200 if self.scheme == "gs" else 201, headers={"etag": '"1"'})
        if name not in self.objects:
            return Reply(404)
        if request.method == "DELETE":
            del self.objects[name]
            return Reply(204)
        return loopback_http.ranged(request, self.objects[name])


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_against_a_mock(every_cloud, scheme):
    mock, url = Mock(scheme), f"{scheme}://box/run"
    every_cloud.backend = mock
    mock.objects[f"run/{entry(1, 'claim')}"] = b"anchor"
    reports = publish(url, range(4), keep=2)
    assert [each.anchors for each in reports] == [1, 1, 0, 0] and pulls(url, model(3))
    files = [entry(1, "anchor"), *(entry(step, "patch") for step in (1, 2, 3))]
    assert sorted(mock.objects) == [f"run/{name}" for name in [".recent", *files]]
