import asyncio
import ssl

import pytest
import trustme

from tests.flaky_line import dead_url
from tokenspool.workers.outside import errors
from tokenspool.workers.outside.http import HttpClient

OK = b"HTTP/1.1 200 OK\r\n"


def chunked(*parts):
    body = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts)
    return OK + b"Transfer-Encoding: chunked\r\n\r\n" + body


def exchange(answer, url="http://127.0.0.1:{port}", at_a_time=1, **listening):
    """Stream from a server that gives its answer a byte at a time. Returns the head and events."""
    heads, events = [], []

    async def serve(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n{}")).decode())
        for start in range(0, len(answer), at_a_time):
            if not writer.is_closing():
                writer.write(answer[start : start + at_a_time])
                await asyncio.sleep(0)
        writer.close()

    async def run():
        if "path" in listening:
            server, port = await asyncio.start_unix_server(serve, **listening), 0
        else:
            server = await asyncio.start_server(serve, "127.0.0.1", 0, **listening)
            port = server.sockets[0].getsockname()[1]
        async with server:
            client = HttpClient(url.format(port=port), "secret")
            await client.stream("/v1/x", {}, lambda e: events.append(e) or "end" not in e)

    asyncio.run(run())
    return heads[0], events


@pytest.mark.parametrize("frame", [chunked, lambda *parts: OK + b"\r\n" + b"".join(parts)])
def test_events_are_whole_however_the_bytes_come(frame):
    parts = (
        b': ping\n\ndata: {"a": "\xc3',
        b'\xa9"}\r\n\r\ndata:{"end": 1}\n\ndata: {"late": 1}\n\n',
    )
    assert exchange(frame(*parts))[1] == [{"a": "é"}, {"end": 1}]


def test_an_event_may_have_megabytes():
    event = b'data: {"end": "%s"}\n\n' % (b"x" * 2**22)
    assert len(exchange(chunked(event), at_a_time=2**16)[1][0]["end"]) == 2**22


def test_a_path_before_v1_is_kept_and_the_key_is_sent():
    head, _ = exchange(chunked(b'data: {"end": 1}\n'), "http://127.0.0.1:{port}/gpu0/v1/")
    assert head.startswith("POST /gpu0/v1/x HTTP/1.1\r\n")
    assert "Authorization: Bearer secret\r\n" in head


def test_proxy_variables_are_not_read(monkeypatch):
    with dead_url() as url:
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "")
        assert exchange(chunked(b'data: {"end": 1}\n'))[1] == [{"end": 1}]


def test_a_unix_socket_serves(tmp_path):
    path = tmp_path / "s"
    assert exchange(chunked(b'data: {"end": 1}\n'), f"unix://{path}", path=path)[1] == [{"end": 1}]


def test_tls_needs_a_trusted_certificate(monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    answer, url = chunked(b'data: {"end": 1}\n'), "https://127.0.0.1:{port}"
    with pytest.raises(errors.RefusedError, match="CERTIFICATE_VERIFY_FAILED"):
        exchange(answer, url, ssl=context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert exchange(answer, url, ssl=context)[1] == [{"end": 1}]


def in_stream(code, message):
    return chunked(b'data: {"error": {"code": %d, "message": "%s"}}\n\n' % (code, message))


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (b"", errors.EngineError, "closed the connection"),
        (b"-ERR unknown command\r\n", errors.RefusedError, "no HTTP"),
        (b"HTTP/1.1 503 Bad\r\n\r\n<html>", errors.EngineError, "503"),
        (b"HTTP/1.1 307 Go\r\nLocation: /v2\r\n\r\n", errors.RefusedError, "307.*--engine-url"),
        (b'HTTP/1.1 400 Bad\r\n\r\n{"message": "why"}', errors.RefusedError, "^why$"),
        (b'HTTP/1.1 401 No\r\n\r\n{"error": "Who"}', errors.RefusedError, "--engine-key"),
        (chunked(b'data: {"a": 1}\n\n'), errors.EngineError, "broke off"),
        (OK + b'\r\ndata: {"end": ', errors.EngineError, "broke off"),
        (chunked(b"data: [DONE]\n\n", b""), errors.EngineError, "broke off"),
        (in_stream(400, b"why"), errors.RefusedError, "^why$"),
        (in_stream(500, b"why"), errors.EngineError, "^why$"),
        (in_stream(500, b"Context size has been exceeded."), errors.OverloadedError, "overloaded"),
    ],
)
def test_each_fault_is_told_apart(answer, kind, words):
    with pytest.raises(kind, match=words) as caught:
        exchange(answer)
    assert (caught.type, caught.value.hits_all) == (kind, words in ("broke off", "overloaded"))


@pytest.mark.parametrize(
    "answer",
    [b'HTTP/1.1 401 No\r\n\r\n{"error": "secret is old"}', in_stream(400, b"secret is old")],
)
def test_a_key_that_an_answer_quotes_is_not_repeated(answer):
    with pytest.raises(errors.EngineError, match=r"\[key\] is old"):
        exchange(answer)


def test_a_dead_port_is_an_engine_that_is_down():
    with dead_url() as url, pytest.raises(errors.UnreachableError, match="refused"):
        asyncio.run(HttpClient(url).json("/props"))
