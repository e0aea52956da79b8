"""Finding a bucket and its credentials, and what is said on entry when that fails."""

import datetime
import json
import os
import random
import traceback
from pathlib import Path

import pytest
from bucket_proxy import FORBIDDEN, Answer, error
from bucket_servers import AZURE_ACCOUNT, AZURE_KEY, S3_KEYS
from checkpoint_support import restored_step, save_steps
from cli_support import command

from stepkeeper import Checkpointer, CheckpointError, Run
from stepkeeper._buckets import Bucket, location_of
from stepkeeper.checkpoint._storage import _bucket_probe


def enter(url):
    with Run(url, {"count": 0}, progress=False):
        pass


ENTRIES = pytest.mark.parametrize("entry", [enter, Checkpointer], ids=["Run", "Checkpointer"])


@pytest.mark.parametrize(
    "typed", ["s3://b/runs/a", "s3://b/runs/a/", " S3://b//runs/a\n", Path("s3://b/runs") / "a"]
)
def test_a_url_reads_the_same_however_it_was_typed(typed):
    assert location_of(typed) == "s3://b/runs/a"


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("s3//b/run", "begins with s3://"),
        ("s3://", "not the name of a bucket"),
        ("gcs://b/run", "gs://BUCKET/PATH"),
        ("https://b.s3.example/run?X-Amz-Signature=hidden", "cannot be kept at https://"),
        ("az://box/run?sig=hidden", "no query"),
        ("s3://key:hidden@b/run", "no query, user or port"),
        ("s3://b/a/../run", "'..'"),
        ("s3://b/" + "x" * 800, "at most 700 bytes"),
        (Path("s3://b/run").absolute(), "joined to a local path"),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(typed, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        Run(typed)
    assert "hidden" not in str(caught.value)


def test_a_path_keeps_its_odd_characters(store):
    url = f"{store.url}/lr=1e-3, 50% #é+"
    save_steps(url, 1)
    assert restored_step(Checkpointer(url)) == 1
    assert "lr=1e-3, 50% #é+/step-1/manifest.json" in store.objects()


@ENTRIES
def test_a_missing_bucket_is_named(store, entry):
    with pytest.raises(OSError, match=r"://absent/run.*no such bucket"):
        entry(f"{store.server.scheme}://absent/run")


@ENTRIES
@pytest.mark.parametrize("fault", ["outage", "not found", "busy"])
def test_an_unreachable_bucket_is_not_taken_for_an_empty_one(s3, entry, fault):
    if fault == "outage":
        s3.proxy.outage()
    s3.proxy.fault = lambda request: Answer(404) if fault == "not found" else error(503, "SlowDown")
    with pytest.raises(OSError, match=rf"cannot list 's3://.*127\.0\.0\.1:{s3.proxy.port}") as caught:
        entry(s3.url)
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_reader_needs_no_right_to_write_and_a_run_is_refused_on_entry(s3):
    save_steps(f"{s3.url}/checkpoints", 1)
    s3.use(s3.server.read_only_environment())
    assert restored_step(Checkpointer(f"{s3.url}/checkpoints")) == 1
    with pytest.raises(PermissionError, match=r"cannot write .*403.*check the credentials"):
        enter(s3.url)


def test_a_missing_right_to_delete_shows_on_entry(s3):
    s3.proxy.fault = lambda request: (
        FORBIDDEN if request.method == "DELETE" or "?delete" in request.path else None
    )
    with pytest.raises(PermissionError, match="cannot delete"):
        enter(s3.url)


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_conditions_is_refused(s3, monkeypatch, header):
    monkeypatch.setattr(_bucket_probe, "RACERS", 2)
    s3.proxy.fault = lambda request: (
        Answer(200, headers={"ETag": '"1"'}) if header in request.headers else None
    )
    with pytest.raises(CheckpointError, match=f"cannot hold a lease.*{header}"):
        enter(s3.url)
    assert s3.objects() == {}


def test_a_missing_extra_is_named(run_program):
    result = run_program("""
        import sys
        sys.modules["botocore"] = None
        from stepkeeper import Run
        Run("s3://bucket/run").__enter__()
    """)
    assert result.stderr.splitlines()[-1].endswith("install stepkeeper with its extra `cloud`")


@pytest.fixture
def no_variables(s3, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(s3, no_variables, tmp_path):
    keys = {"Version": 1, "AccessKeyId": S3_KEYS[0], "SecretAccessKey": S3_KEYS[1]}
    keys["Expiration"] = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)).isoformat()
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / "config").write_text(
        f"[profile lab]\nregion = eu-west-3\nendpoint_url = http://127.0.0.1:{s3.proxy.port}\n"
        f"credential_process = cat {tmp_path / 'keys.json'}\n"
    )
    s3.use({"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_PROFILE": "lab"})
    save_steps(s3.url, 1)
    assert f"Credential={S3_KEYS[0]}/" in (signature := s3.proxy.requests[-1].headers["Authorization"])
    assert "/eu-west-3/s3/" in signature


def test_no_credentials_and_an_unknown_profile_are_named(s3, no_variables):
    s3.use({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3.proxy.port}"})
    with pytest.raises(PermissionError, match="no credentials were found"):
        Checkpointer(s3.url)
    s3.use({"AWS_PROFILE": "mistyped"})
    with pytest.raises(PermissionError, match=r"profile \(mistyped\) could not be found"):
        Checkpointer(s3.url)


def test_a_bucket_in_another_region_is_followed_there(s3):
    def fault(request):
        if request.path == "/bucket" and request.method == "HEAD":
            return Answer(403, headers={"x-amz-bucket-region": "ap-south-1"})
        return None if "/ap-south-1/s3/" in request.headers["Authorization"] else Answer(301)

    s3.proxy.fault = fault
    save_steps(s3.url, 1)
    assert restored_step(Checkpointer(s3.url)) == 1


@pytest.mark.parametrize(
    ("variables", "endpoint"),
    [
        ({"AWS_REGION": "eu-west-3"}, "https://s3.eu-west-3.amazonaws.com"),
        ({"AWS_DEFAULT_REGION": "cn-north-1"}, "https://s3.cn-north-1.amazonaws.com.cn"),
        (
            {"AWS_REGION": "us-east-2", "AWS_USE_FIPS_ENDPOINT": "true"},
            "https://s3-fips.us-east-2.amazonaws.com",
        ),
        ({"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:1/"}, "http://127.0.0.1:1"),
    ],
)
def test_the_endpoint_is_the_one_that_the_aws_command_would_use(monkeypatch, variables, endpoint):
    """It is only worked out, and no request is made."""
    aws = pytest.importorskip("stepkeeper._buckets._aws")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert aws.Aws("bucket").endpoint == endpoint


def test_azure_takes_a_signature_from_the_file_of_az_and_never_shows_it(store_for, monkeypatch, tmp_path):
    pytest.importorskip("azure.storage.blob")
    from azure.storage.blob import generate_container_sas

    store = store_for("az")
    tomorrow = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
    token = generate_container_sas(AZURE_ACCOUNT, "bucket", AZURE_KEY, permission="racwdl", expiry=tomorrow)
    endpoint = f"http://127.0.0.1:{store.proxy.port}/{AZURE_ACCOUNT}"
    (tmp_path / "config").write_text(
        f"\ufeff[storage]\r\nsas_token = ?{token}\r\nservice_endpoint={endpoint}\r\n"
    )
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    store.use({"AZURE_CONFIG_DIR": str(tmp_path), "AZURE_STORAGE_ACCOUNT": AZURE_ACCOUNT})
    save_steps(store.url, 1)
    assert restored_step(Checkpointer(store.url)) == 1
    store.proxy.outage()
    with pytest.raises(ConnectionError) as caught:
        Checkpointer(store.url)
    assert "sig=" not in "".join(traceback.format_exception(caught.value))


def test_google_gets_the_token_of_its_default_credentials(store_for, monkeypatch, tmp_path):
    pytest.importorskip("google.auth")
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    store = store_for("gs")
    endpoint, forms = f"http://127.0.0.1:{store.proxy.port}", serialization.PrivateFormat
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(serialization.Encoding.PEM, forms.PKCS8, serialization.NoEncryption()).decode()
    account = {"type": "service_account", "client_email": "a@b.invalid", "token_uri": f"{endpoint}/token"}
    (tmp_path / "key.json").write_text(json.dumps(account | {"private_key": pem, "private_key_id": "1"}))
    granted = Answer(200, b'{"access_token": "granted", "expires_in": 3600}')
    store.proxy.fault = lambda request: granted if request.path == "/token" else None
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    store.use({"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "key.json"), "GOOGLE_BASE_URL": endpoint})
    save_steps(store.url, 1)
    assert store.proxy.requests[-1].headers["Authorization"] == "Bearer granted"


def test_no_credential_reaches_an_error_or_a_file(s3, tmp_path):
    enter(s3.url)
    stored = b"".join(path.read_bytes() for path in s3.copy_to(tmp_path).rglob("*") if path.is_file())
    quoted = f"<Error><Code>SignatureDoesNotMatch</Code><AWSAccessKeyId>{S3_KEYS[0]}</AWSAccessKeyId></Error>"
    s3.proxy.fault = lambda request: Answer(403, quoted.encode())
    with pytest.raises(PermissionError, match="403 SignatureDoesNotMatch") as caught:
        enter(s3.url)
    shown = "".join(traceback.format_exception(caught.value)) + command("status", s3.url).output
    assert not any(secret in shown or secret.encode() in stored for secret in S3_KEYS)


def test_a_bucket_draws_nothing_from_the_programs_random_numbers(store):
    before = random.getstate()
    save_steps(store.url, 1, 2, keep=1)
    assert random.getstate() == before


def test_a_forked_child_makes_its_own_connection(s3):
    (bucket := Bucket(s3.url)).write("parent", b"1")
    if not (pid := os.fork()):
        try:
            bucket.write("child", bucket.read("parent")[0])
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert bucket.read("child")[0] == b"1"


def test_a_wrong_level_is_not_a_fresh_start(s3):
    save_steps(f"{s3.url}/checkpoints", 1)
    assert restored_step(Checkpointer(f"{s3.url}/checkpoints/step-1")) == 1
    for attempt, cause in [
        (lambda: Checkpointer(s3.url).steps(), "is the folder of a run"),
        (lambda: Checkpointer(f"{s3.url}/checkpoints/step-2").steps(), r"has the steps \[1\]"),
        (lambda: enter(f"{s3.url}/checkpoints"), "holds checkpoints itself"),
        (lambda: enter(f"{s3.url}/checkpoints/step-1"), "is one checkpoint"),
        (lambda: save_steps(f"{s3.url}/checkpoints/step-1", 2), "is one checkpoint"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            attempt()
