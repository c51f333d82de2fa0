"""Reaching a provider over HTTPS and through a proxy."""

import asyncio
import base64
import ssl
import subprocess

import pytest

from rollstream.workers.gateway.proxy import proxy_for

from ..support.rollouts import Attempt

PASSWORD = "open-sesame"
# The name never resolves, and only the test's proxy is asked for it.
BEHIND_PROXY = {"model": "m", "client": {"base_url": "https://provider.invalid/v1"}}


@pytest.fixture
def set_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    proxy_for.cache_clear()
    yield lambda url: monkeypatch.setenv("https_proxy", url)
    proxy_for.cache_clear()


@pytest.mark.parametrize("scheme", ["http://", ""])
async def test_a_proxy_gets_its_password_and_the_trace_does_not(set_proxy, scheme):
    requests = []

    async def refuse(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        set_proxy(f"{scheme}user:{PASSWORD}@127.0.0.1:{server.sockets[0].getsockname()[1]}")
        attempt = await Attempt("chat('hi')", agent=BEHIND_PROXY, gateway={"retries": 0})
    assert base64.b64encode(f"user:{PASSWORD}".encode()) in requests[0]
    assert "407" in attempt.error.message
    assert PASSWORD.encode() not in attempt.line
    assert PASSWORD not in str(attempt.events())


async def test_the_password_in_a_malformed_proxy_url_stays_out_of_the_trace(set_proxy):
    set_proxy(f"http://user:{PASSWORD}@127.0.0.1:port")
    attempt = await Attempt("chat('hi')", agent=BEHIND_PROXY, gateway={"retries": 0})
    assert attempt.error.type == "ProviderUnavailable"
    assert PASSWORD.encode() not in attempt.line


@pytest.fixture
def self_signed(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


async def test_a_certificate_that_does_not_verify_is_a_fault_of_the_set_up(self_signed):
    async with await asyncio.start_server(lambda *_: None, "127.0.0.1", 0, ssl=self_signed) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        attempt = await Attempt("chat('hi')", agent={"model": "m", "client": {"base_url": url}})
    assert (attempt.error.type, attempt.remedy) == ("ProviderDenied", "stop")
    assert "SSL_CERT_FILE" in attempt.error.message
