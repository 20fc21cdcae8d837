"""Fetching, from servers on loopback that the tests start."""

import itertools
import shutil
import socket
import subprocess
import threading
import tracemalloc
from base64 import b64encode

import pytest
from numpy.testing import assert_array_equal

from tests.media.samples import PIXELS, PNG, read
from tests.support.image_server import (
    chunked,
    dripping,
    gzipped,
    head,
    redirect,
    reply,
    serving_images,
)
from tokenmill.errors import RequestError
from tokenmill.media.reading import connections


@pytest.fixture
def server():
    with serving_images() as server:
        yield server


@pytest.fixture
def inner(monkeypatch):
    """A second server. Its address counts as private, and the first one's as public."""
    monkeypatch.setattr(connections, "is_public", lambda address: address == "127.0.0.1")
    with serving_images("127.0.0.2") as server:
        yield server


@pytest.fixture
def resolver(monkeypatch):
    """Makes every name lead to the addresses that a function gives."""

    def install(addresses_of):
        def look_up(host, port, **_):
            return [(socket.AF_INET, 0, 0, "", (each, port)) for each in addresses_of(host)]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)

    return install


def fetched(url, **settings):
    return read(url, allow_private_media_urls=True, **settings)


@pytest.mark.parametrize(
    "send",
    [
        reply,
        chunked,
        gzipped,
        lambda file: [head(), file],
        lambda file: [head(100), *reply(file, content_type="text/html", content_encoding="UTF-8")],
    ],
    ids=["length", "chunks", "gzip", "until closed", "wrong headers"],
)
def test_a_file_arrives_up_to_the_limit_however_it_is_sent(server, send):
    url = server.add(send(PNG.ljust(1000, b"\0")))
    assert_array_equal(fetched(url, max_image_bytes=1000), PIXELS)
    with pytest.raises(RequestError, match="max_image_bytes"):
        fetched(url, max_image_bytes=999)


def test_the_request_is_well_formed_and_uses_no_proxy(server, monkeypatch):
    server.add(PNG, "/caf%C3%A9%20x%2Fy.png?sig=a%2Bb&n=[1]")
    authority = server.origin.removeprefix("http://")
    with serving_images() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.origin)
        monkeypatch.setenv("no_proxy", "")
        fetched(f" HTTP://me:p%40ss@{authority}/café x%2Fy.png?sig=a%2Bb&n=[1]#top\n")

    ((_, headers),) = server.requests
    assert proxy.requests == []
    assert headers.get_all("Host") == [authority]
    assert headers["User-Agent"].startswith("tokenmill/")
    assert headers["Accept-Encoding"] == "identity"
    assert headers["Authorization"] == f"Basic {b64encode(b'me:p@ss').decode()}"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_by_default_however_it_is_spelled(server, host):
    with pytest.raises(RequestError, match=r"not at a public address.*allow_private_media_urls"):
        read(server.add(PNG).replace("127.0.0.1", host))
    assert server.requests == []


def test_a_redirect_is_checked_again(server, inner):
    assert_array_equal(read(server.add(redirect(server.add(PNG)))), PIXELS)
    url = server.add(redirect(inner.add(PNG)))
    with pytest.raises(RequestError, match=r"after a redirect, 127\.0\.0\.2 is not at a public"):
        read(url)
    with pytest.raises(RequestError, match=r"after a redirect, .* not in allowed_media_domains"):
        fetched(url, allowed_media_domains=["127.0.0.1"])
    assert inner.requests == []


def test_a_name_cannot_lead_elsewhere_after_it_is_checked(server, inner, resolver):
    answers = iter([["127.0.0.1"], ["127.0.0.2"]])
    resolver(lambda host: next(answers))
    assert_array_equal(read(server.add(PNG).replace("127.0.0.1", "images.test")), PIXELS)
    assert list(answers) == [["127.0.0.2"]]


def test_only_the_public_addresses_of_a_name_are_tried(inner, resolver):
    resolver(lambda host: ["127.0.0.2", "127.0.0.1"])
    url = inner.add(PNG).replace("127.0.0.2", "images.test")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", inner.server_port))
        with pytest.raises(RequestError, match="the connection failed: Connection refused"):
            read(url)
        assert inner.requests == []

        resolver(lambda host: ["127.0.0.1", "127.0.0.2"])
        assert_array_equal(fetched(url), PIXELS)


@pytest.mark.parametrize(
    "host, allowed",
    [
        ("Images.TEST.", True),
        ("a.b.cdn.test", True),
        ("bücher.test", True),
        ("sub.images.test", False),
        ("cdn.test", False),
        ("evilcdn.test", False),
        ("images.test.evil.test", False),
        ("images.test@evil.test", False),
    ],
)
def test_allowed_domains_are_whole_names(server, resolver, host, allowed):
    resolver(lambda host: ["127.0.0.1"])
    url = server.add(PNG).replace("127.0.0.1", host)
    domains = ["images.test", "*.cdn.test", "xn--bcher-kva.test"]
    if allowed:
        assert_array_equal(fetched(url, allowed_media_domains=domains), PIXELS)
    else:
        with pytest.raises(RequestError, match="not in allowed_media_domains"):
            fetched(url, allowed_media_domains=domains)


def test_five_redirects_are_followed_and_no_more(server):
    server.add(PNG, "/%C3%A9")
    url = "/é"
    for status in (301, 302, 303, 307, 308):
        url = server.add(redirect(url, status))
    assert_array_equal(fetched(url), PIXELS)
    with pytest.raises(RequestError, match="redirects more than 5 times"):
        fetched(server.add(redirect(url)))


def test_a_redirect_carries_no_password_to_another_host(server, inner):
    fetched(server.add(redirect(inner.add(PNG))).replace("//", "//me:secret@"))
    assert "Authorization" not in inner.requests[0][1]


def test_a_redirect_cannot_reach_a_file(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    url = server.add(redirect((tmp_path / "a.png").as_uri()))
    with pytest.raises(RequestError, match="after a redirect, only http and https"):
        fetched(url, allowed_local_media_path=tmp_path)


@pytest.mark.parametrize(
    "answer",
    [[60], dripping(reply(PNG)[0]), [head(), *dripping(PNG)], itertools.cycle([head(100), 0.01])],
    ids=["silent", "drips headers", "drips the body", "always continues"],
)
def test_a_slow_server_meets_the_deadline(server, answer):
    with pytest.raises(RequestError, match=r"more than 0.1 s \(media_fetch_timeout\)"):
        fetched(server.add(answer), media_fetch_timeout=0.1)


def test_redirects_share_one_deadline(server):
    url = server.add(PNG)
    for _ in range(4):
        url = server.add([0.08, *redirect(url)])
    with pytest.raises(RequestError, match="media_fetch_timeout"):
        fetched(url, media_fetch_timeout=0.2)


def test_a_slow_lookup_meets_the_deadline(server, resolver):
    released = threading.Event()
    resolver(lambda host: released.wait(5) and ["127.0.0.1"])
    with pytest.raises(RequestError, match="media_fetch_timeout"):
        fetched(server.add(PNG), media_fetch_timeout=0.05)
    released.set()


def test_an_unknown_host_is_named(resolver):
    def fail(host):
        raise socket.gaierror

    resolver(fail)
    with pytest.raises(RequestError, match=r"the host images\.test cannot be found"):
        fetched("http://images.test/a.png")


@pytest.mark.parametrize(
    "answer",
    [
        lambda: [head(content_length=10**12), 60],
        lambda: itertools.chain([head()], itertools.repeat(bytes(65536))),
        lambda: chunked(bytes(200_000), 65536),
        lambda: gzipped(bytes(20_000_000)),
    ],
    ids=["declared", "endless", "chunks", "gzip bomb"],
)
def test_too_large_a_file_is_refused_without_being_held(server, answer):
    url = server.add(answer())
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=r"more than 100,000 bytes \(max_image_bytes\)"):
            fetched(url, max_image_bytes=100_000)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_what_is_not_the_body_is_limited_too(server):
    trailers = itertools.repeat(b"a: " + b"b" * 60_000 + b"\r\n")
    url = server.add(itertools.chain([head(transfer_encoding="chunked"), b"0\r\n"], trailers))
    with pytest.raises(RequestError, match=r"max_image_bytes|not valid HTTP"):
        fetched(url, max_image_bytes=1000)


@pytest.mark.parametrize(
    "answer, message",
    [
        (reply(b"secret", 404), "the server answered 404 Not Found$"),
        (reply(PNG, 206), "answered 206"),
        (reply(b"", 302), "answered 302"),
        ([], "the server closed it"),
        ([b"SSH-2.0-secret\r\n"], "not valid HTTP$"),
        ([head(content_length=1000), PNG], "ends before the file does"),
        (chunked(PNG)[:-2], "ends before the file does"),
        (reply(PNG, content_encoding="gzip"), "not valid gzip"),
        (reply(PNG, content_encoding="br"), "in br encoding"),
        (b"<!DOCTYPE html><title>secret</title>", "a web page"),
        (b"", "the file is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_answer_is_explained_but_not_repeated(server, answer, message):
    with pytest.raises(RequestError, match=message) as caught:
        fetched(server.add(answer))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    ["http:", "http:///a", "http://[::1/", "http://a.test:x/", "http://a b/", "http://\ud800/"],
)
def test_a_malformed_url_is_not_looked_up(url, resolver):
    resolver(pytest.fail)
    with pytest.raises(RequestError, match="the URL is malformed"):
        read(url)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_certificate_must_be_trusted_and_name_the_host(tmp_path, monkeypatch, resolver, request):
    pem = tmp_path / "images.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=DNS:images.test"]
    subprocess.run([*make.split(), *names, "-keyout", pem, "-out", pem], check=True)
    request.addfinalizer(connections._tls_context.cache_clear)
    resolver(lambda host: ["127.0.0.1"])

    with serving_images(certificate=pem) as server:
        url = server.add(PNG).replace("127.0.0.1", "images.test")
        with pytest.raises(RequestError, match=r"certificate is not trusted: self.signed"):
            fetched(url)

        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        connections._tls_context.cache_clear()
        assert_array_equal(fetched(url), PIXELS)
        with pytest.raises(RequestError, match="certificate is not trusted: Hostname mismatch"):
            fetched(url.replace("images.test", "other.test"))
