"""Several credentials for one host, credentials in the query, and AWS signatures."""

import hashlib
import hmac
import io
import json
import re
from urllib.parse import parse_qsl, quote, unquote

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from tests.lab import http2, wire
from tests.lab.origin import BLOCK

API_KEY, APP_KEY = "api-key-0123456789", "app+key/0123&4567=89"
AWS_ID, AWS_SECRET, AWS_TOKEN = "LABKEYID", "lab/secret+key/0123456789", "lab-session-token/0123456789=="
POLICY = """
allow:
  - host: metrics.test
    ports: [443, 9443]
    credential:
      - {header: X-Api-Key, from_env: API_KEY}
      - {query: app_key, from_env: APP_KEY}
  - {host: storage.test, credential: {aws_sigv4: {service: s3, region: eu-west-1}}}
  - {host: tables.test, credential: {aws_sigv4: {service: dynamodb, region: eu-west-1}}}
  - {host: unsigned.test, inspect: true}
secrets: []
"""
FLAGS = {
    "env": {"API_KEY": API_KEY, "APP_KEY": APP_KEY, "AWS_EC2_METADATA_DISABLED": "true"}
    | {"AWS_ACCESS_KEY_ID": AWS_ID, "AWS_SECRET_ACCESS_KEY": AWS_SECRET, "AWS_SESSION_TOKEN": AWS_TOKEN}
}
SENT = f"app_key={quote(APP_KEY, safe='')}"


@pytest.mark.parametrize(
    ("query", "rest"),
    [
        ("", ""),
        ("?app_key=placeholder", ""),
        ("?a=%7e+b;c&app_key=theirs&my_app_key=1", "&a=%7e+b;c&my_app_key=1"),
        ("?APP.KEY=theirs&%61pp_key&a=1;app_key=theirs&app_key[]=theirs", "&a=1"),
    ],
)
def test_each_credential_replaces_the_clients_own(guard, lab, query, rest):
    assert guard.fetch(f"https://metrics.test/series{query}", headers={"x_api_key": "theirs"}).status == 200
    (seen,) = lab.origin.requests
    assert seen.target == f"/series?{SENT}{rest}"
    assert (seen.headers.get_all("X-Api-Key"), seen.headers["x_api_key"]) == ([API_KEY], None)


def test_they_are_sent_over_http2(guard, lab):
    origin = http2.Origin(lab, "metrics.test", 9443)
    assert http2.connect(guard, "metrics.test:9443").fetch("metrics.test:9443", "/a?b").outcome == (200, None)
    assert [origin.requests[0].headers[name] for name in (":path", "x-api-key")] == [f"/a?{SENT}&b", API_KEY]


def test_a_secret_in_the_query_is_masked_and_never_logged_or_let_out(guard, lab):
    def redirect(handler):
        body = f"{handler.path} {handler.query} {handler.headers}".encode()
        handler.reply(body, 302, {"Location": f"/login?next={quote(handler.path, safe='')}"})

    lab.origin.routes["/"] = redirect
    reply = guard.fetch("https://metrics.test/series")
    assert reply.status == 302 and b"app_key=***" in reply.body
    assert "0123" not in f"{reply.headers['Location']}{reply.body}"
    assert guard.fetch(f"https://unsigned.test/?{SENT}").outcome == (403, "secret_in_request")
    assert "4567%3D" not in guard.log_file.read_text() + guard.output


class Aws:
    """Checks each signature by AWS's published steps, without botocore."""

    def __init__(self, origin):
        self.objects = {}
        origin.routes["/"] = self._serve

    def _serve(self, handler):
        body = b"".join(handler.body())
        if not self._is_signed(handler, body):
            echo = f"<Error><Code>SignatureDoesNotMatch</Code><Message>{handler.headers}</Message></Error>"
            return handler.reply(echo.encode(), 403)
        if handler.command == "PUT":
            chunked = "aws-chunked" in handler.headers.get("Content-Encoding", "")
            self.objects[handler.path] = b"".join(_chunks(io.BytesIO(body))) if chunked else body
        answer = self.objects.get(handler.path.partition("?")[0]) if handler.command == "GET" else b""
        return handler.reply(b'{"TableNames": ["herons"]}' if handler.command == "POST" else answer)

    def _is_signed(self, handler, body):
        headers = handler.headers
        form = rf"AWS4-HMAC-SHA256 Credential={AWS_ID}/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        if not (given := re.fullmatch(form, headers.get("Authorization", ""))):
            return False
        scope, names = given[1], given[2].split(";")
        is_s3 = "/eu-west-1/s3/" in scope
        path, _, query = handler.path.partition("?")
        payload = headers.get("X-Amz-Content-SHA256") if is_s3 else hashlib.sha256(body).hexdigest()
        pairs = sorted((quote(k, safe=""), quote(v, safe="")) for k, v in parse_qsl(query, True))
        lines = [handler.command, quote(unquote(path) if is_s3 else path), "&".join(map("=".join, pairs))]
        lines += [f"{name}:{','.join(headers.get_all(name))}" for name in names]
        digest = hashlib.sha256("\n".join([*lines, "", given[2], payload]).encode()).hexdigest()
        key = f"AWS4{AWS_SECRET}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{headers['X-Amz-Date']}\n{scope}\n{digest}"):
            key = hmac.digest(key, part.encode(), "sha256")
        needed = {"host", *(name.lower() for name in headers if name.lower().startswith("x-amz-"))}
        has_token = headers.get_all("X-Amz-Security-Token") == [AWS_TOKEN]
        return key.hex() == given[3] and needed <= set(names) and has_token


def _chunks(stream):
    while size := int(stream.readline(), 16):
        yield stream.read(size)
        stream.readline()


def client(guard, service, host):
    """As in a sandbox, it has only placeholders."""
    config = Config(
        proxies={"https": guard.url}, s3={"addressing_style": "path"}, retries={"max_attempts": 0}
    )
    session = boto3.Session(*["egressguard-placeholder"] * 3, region_name="us-east-1")
    return session.client(service, endpoint_url=f"https://{host}", verify=str(guard.bundle), config=config)


def test_boto3_passes_a_streamed_put_and_a_get(guard, lab):
    aws, s3 = Aws(lab.origin), client(guard, "s3", "storage.test")
    place = {"Bucket": "bucket", "Key": "a folder//heron+é.bin"}
    s3.put_object(**place, Body=io.BytesIO(BLOCK * 3), Metadata={"kind": "bird"})
    assert lab.origin.requests[0].headers["X-Amz-Content-SHA256"] == "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
    assert list(aws.objects.values()) == [BLOCK * 3]
    assert s3.get_object(**place, VersionId="a/b c+d")["Body"].read() == BLOCK * 3
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        client(guard, "s3", "unsigned.test").get_object(**place)


def test_another_service_gets_a_signature_over_the_body(guard, lab):
    Aws(lab.origin)
    assert client(guard, "dynamodb", "tables.test").list_tables(Limit=5)["TableNames"] == ["herons"]


def test_a_client_that_does_not_sign_works_and_signed_chunks_are_refused(guard, lab):
    Aws(lab.origin)
    assert guard.fetch("https://storage.test/bucket/a=b?tag=a/b", "PUT", body=b"heron").status == 200
    chunks = {"X-Amz-Content-SHA256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"}
    reply = guard.fetch("https://storage.test/a", "PUT", chunks, b"heron")
    assert reply.outcome == (400, "invalid_request") and b"chunkedEncodingEnabled(false)" in reply.body


def test_the_session_token_is_masked_in_the_hex_dump_of_an_s3_error(guard, lab):
    def mismatch(handler):
        dump = f"x-amz-security-token:{handler.headers['X-Amz-Security-Token']}\n".encode().hex(" ")
        handler.reply(f"<CanonicalRequestBytes>{dump}</CanonicalRequestBytes>".encode(), 403)

    lab.origin.routes["/"] = mismatch
    assert b"3a " + b"*" * (3 * len(AWS_TOKEN) - 1) + b" 0a" in guard.fetch("https://storage.test/").body


def test_the_keys_and_the_signature_are_masked_and_the_secret_key_cannot_leave(guard, lab):
    lab.origin.routes["/"] = lambda handler: handler.reply(
        json.dumps([*handler.headers.values(), AWS_SECRET]).encode()
    )
    said = guard.fetch("https://storage.test/").body.decode()
    assert AWS_ID in said and "Signature=" + "*" * 64 in said and "0123456789" not in said
    assert (
        guard.fetch("https://unsigned.test/", "POST", body=AWS_SECRET.encode()).reason == "secret_in_request"
    )


def test_without_keys_nothing_is_sent_and_a_file_written_later_is_used(start_guard, lab):
    Aws(lab.origin)
    env = {"API_KEY": API_KEY, "APP_KEY": APP_KEY, "AWS_EC2_METADATA_DISABLED": "true"}
    guard = start_guard(POLICY, env=env)
    assert guard.fetch("https://storage.test/a", "PUT").status == 503
    wire.wait_for(lambda: "botocore finds no AWS keys" in guard.output)
    assert lab.origin.requests == []
    keys = f"aws_access_key_id={AWS_ID}\naws_secret_access_key={AWS_SECRET}\naws_session_token={AWS_TOKEN}"
    (guard.folder / ".aws").mkdir()
    (guard.folder / ".aws/credentials").write_text(f"[default]\n{keys}\n")
    wire.wait_for(lambda: guard.fetch("https://storage.test/a", "PUT").status == 200)
