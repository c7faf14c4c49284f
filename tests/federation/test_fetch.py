"""One poll, against endpoints that misbehave."""

import asyncio
import gzip
import ssl
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from citadel.errors import CitadelError
from citadel.federation import fetch
from citadel.pki.bundles import Bundle, bundle_bytes
from citadel.trust.state import Partner
from tests.testbed.authorities import make_ca
from tests.testbed.partner import save_leaf

ROOT, STRANGER = make_ca("Partner"), make_ca("Stranger")
BUNDLE = Bundle((ROOT.certificate,), sequence=7)
BODY = bundle_bytes(BUNDLE)
ENDPOINT = "spiffe://bank.example/endpoint"


class Handler(BaseHTTPRequestHandler):
    """A page is (status, headers, chunks), and `/` serves the bundle unless it is replaced."""

    def do_GET(self):
        self.server.asked.append(self.path)
        status, headers, chunks = self.server.pages[self.path]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            for chunk in chunks:
                self.wfile.write(chunk)

    def log_message(self, *args):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start(pages=None, issuer=ROOT, names=(ENDPOINT, "127.0.0.1"), ca=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(save_leaf(tmp_path / "leaf.pem", issuer, *names, ca=ca))
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.pages, server.asked = {"/": (200, {}, [BODY]), **(pages or {})}, []
        server.url = f"https://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


def by_spiffe(url):
    return Partner("bank.example", Bundle((ROOT.certificate,)), url, ENDPOINT)


def by_web(url):
    return Partner("bank.example", None, url, web_roots=(ROOT.certificate,))


def poll(partner):
    return asyncio.run(fetch.fetch_bundle(partner))


def redirect(to, status=302):
    return status, {"Location": to}, []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "certificate"),
    [
        (by_spiffe, {"issuer": STRANGER}),
        (by_spiffe, {"names": ["spiffe://bank.example/ns/a/sa/b", "127.0.0.1"]}),
        (by_spiffe, {"names": [ENDPOINT, "spiffe://bank.example/other"]}),
        (by_spiffe, {"names": ["127.0.0.1"]}),
        (by_spiffe, {"ca": True}),
        (by_web, {"issuer": STRANGER}),
        (by_web, {"names": [ENDPOINT, "127.0.0.2"]}),
    ],
)
def test_a_wrong_certificate_is_refused_before_any_request_and_behind_a_redirect_too(serve, profile, certificate):
    wrong = serve(**certificate)
    right = serve({"/moved": redirect(wrong.url)})
    assert poll(profile(right.url)) == BUNDLE
    for url in (wrong.url, right.url + "moved"):
        with pytest.raises(CitadelError, match="its certificate is refused"):
            poll(profile(url))
    assert wrong.asked == []


def test_the_partners_own_roots_do_not_count_for_https_web(serve):
    with pytest.raises(CitadelError, match="give --web-roots"):
        poll(replace(by_web(serve().url), bundle=BUNDLE, web_roots=()))


def test_https_spiffe_does_not_fall_back_on_other_roots_once_the_bundle_is_empty(serve):
    with pytest.raises(CitadelError, match="add the partner again"):
        poll(replace(by_spiffe(serve().url), bundle=Bundle()))


def test_three_redirects_are_followed_and_a_fourth_is_not(serve):
    server = serve({"/4": redirect("3"), "/3": redirect("2", 301), "/2": redirect("/1", 307), "/1": redirect("/", 308)})
    assert poll(by_spiffe(server.url + "3")) == BUNDLE
    with pytest.raises(CitadelError, match="redirects more than 3 times"):
        poll(by_spiffe(server.url + "4"))
    assert server.asked == ["/3", "/2", "/1", "/", "/4", "/3", "/2", "/1"]


@pytest.mark.parametrize("start", ["http://", "https://user:secret@"])
def test_a_redirect_to_plain_http_or_with_a_password_is_not_followed(serve, start):
    server = serve()
    server.pages["/moved"] = redirect(server.url.replace("https://", start))
    with pytest.raises(CitadelError, match="its redirect is not an https URL") as caught:
        poll(by_web(server.url + "moved"))
    assert (server.asked, "secret" in str(caught.value)) == (["/moved"], False)


def test_a_reply_may_be_as_large_as_the_limit(serve):
    assert poll(by_web(serve({"/": (200, {}, [BODY.ljust(fetch.MAX_REPLY_BYTES)])}).url)) == BUNDLE


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ((200, {}, [BODY.ljust(fetch.MAX_REPLY_BYTES + 1)]), "over the limit of 1 MiB"),
        ((200, {}, iter(lambda: b" " * 65536, None)), "over the limit of 1 MiB"),
        ((200, {"Content-Encoding": "gzip"}, [gzip.compress(BODY.ljust(8 << 20))]), "is not JSON"),
        ((200, {"Content-Length": len(BODY) + 1}, [BODY]), "not completed"),
        ((200, {}, [b"[" * 100_000]), "is not JSON"),
        ((200, {}, [b"{}"]), "no SPIFFE bundle"),
        ((500, {}, [BODY]), "the status is 500"),
        ((302, {}, [BODY]), "the status is 302"),
    ],
    ids=["large", "endless", "compressed", "cut short", "deep", "no keys", "error", "redirect to nowhere"],
)
def test_a_bad_reply_fails_the_poll_with_its_cause(serve, page, cause):
    with pytest.raises(CitadelError, match=cause):
        poll(by_spiffe(serve({"/": page}).url))


def test_a_reply_that_drips_is_given_up_at_the_deadline(serve, monkeypatch):
    monkeypatch.setattr(fetch, "TIMEOUT_SECONDS", 0.5)
    drip = iter(lambda: threading.Event().wait(0.05) or b" ", None)
    with pytest.raises(CitadelError, match=r"no answer in 0\.5 s"):
        poll(by_spiffe(serve({"/": (200, {}, drip)}).url))


@pytest.mark.parametrize(
    ("profile", "certificate", "advice"),
    [
        (by_spiffe, {"issuer": STRANGER, "names": ["127.0.0.1"]}, "shows a web certificate.*without --endpoint-id"),
        (by_spiffe, {"names": ["127.0.0.1"]}, "shows a web certificate.*--web-roots"),
        (by_spiffe, {"issuer": STRANGER}, r"\): check --endpoint-id"),
        (by_web, {"issuer": STRANGER, "names": [ENDPOINT]}, f"shows an SVID .* {ENDPOINT}.*--endpoint-id"),
    ],
)
def test_an_endpoint_of_the_other_profile_is_named_as_such(serve, profile, certificate, advice):
    server = serve(**certificate)
    with pytest.raises(CitadelError, match=advice):
        poll(profile(server.url))
    assert server.asked == []


def test_an_endpoint_may_serve_a_bundle_map(serve):
    body = b'{"trust_domains": {"other.example": {"keys": []}, "bank.example": %s}}' % BODY
    assert poll(by_web(serve({"/": (200, {}, [body])}).url)) == BUNDLE
