"""Where a message's image may come from. No model is needed, so any bytes stand for a file."""

import base64
import os
import random
import ssl

import httpx2
import pytest
import trustme

from actors_engine.protocol.config.server import ChatConfig
from actors_engine.protocol.errors import ConfigError, RequestError
from actors_engine.server.api.images import inline, local, reader, web
from actors_engine.server.api.images.sources import ImageSource
from actors_engine.server.cli.main import run, serve
from support.image_host import ImageHost, redirect, reply, without_end

FILE = random.Random(0).randbytes(1000)
ENCODED = base64.b64encode(FILE).decode()


def read(*urls, hosts=None, folder=None):
    options = ChatConfig(allowed_media_domains=hosts, allowed_local_media_path=folder and str(folder))
    return reader.ImageReader(options).read_all([ImageSource("url", url) for url in urls])


def refusal(*urls, **options):
    with pytest.raises(RequestError) as raised:
        read(*urls, **options)
    return str(raised.value)


@pytest.fixture(autouse=True)
def without_a_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def host():
    with ImageHost({"/a": FILE}) as host:
        yield host


@pytest.fixture
def unlisted():
    with ImageHost({"/a": FILE}) as host:
        yield host


@pytest.mark.parametrize(
    "text",
    [ENCODED, ENCODED.rstrip("="), base64.encodebytes(FILE).decode(), base64.urlsafe_b64encode(FILE).decode()],
    ids=["plain", "unpadded", "in lines", "URL-safe"],
)
def test_base64_is_read_as_tools_write_it_wherever_a_slice_ends(monkeypatch, text):
    monkeypatch.setattr(inline, "CHARACTERS_AT_ONCE", 7)
    assert read(f"data:image/jpg;base64,{text}", f"DATA:;name=a.png;base64,{text}") == [FILE, FILE]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"data:image/png;base64,{ENCODED[:40]}…", "is not valid base64"),
        (f"data:image/png;base64,{ENCODED[:41]}", "is not valid base64"),
        (f"data:image/png;base64,{ENCODED.encode()}", "where its base64 should begin"),
        ("data:image/svg+xml,<svg/>", "without `;base64,`"),
        (ENCODED, "begins with none of"),
        ("photo.jpg", "begins with none of"),
        ("file:///" + "a" * 9000, "more than 8192 characters"),
        (None, "neither data nor a URL"),
    ],
    ids=range(8),
)
def test_a_refusal_says_which_image_is_wrong_and_why(url, cause):
    said = refusal(f"data:;base64,{ENCODED}", url)
    assert said.startswith("image 2 ") and cause in said


def test_by_default_nothing_is_downloaded_and_no_file_is_read(host, tmp_path):
    (tmp_path / "a").write_bytes(FILE)
    assert "allowed_local_media_path" in refusal((tmp_path / "a").as_uri())
    assert "allowed_media_domains" in refusal(f"{host.url}/a") and not host.asked


def test_only_listed_hosts_are_asked_even_after_redirects(host, unlisted):
    host.pages |= {"/near": redirect("/a"), "/away": redirect(f"{unlisted.url}/a"), "/again": redirect("/away")}
    assert read(f"{host.url}/a", f"{host.url}/near", hosts=[host.host]) == [FILE, FILE]
    for url in (f"{unlisted.url}/a", f"http://{host.host}@{unlisted.host}/a", f"{host.url}/again"):
        assert f"{unlisted.host}, which allowed_media_domains does not list" in refusal(url, hosts=[host.host])
    assert not unlisted.asked
    assert read(f"{host.url}/again", hosts=[host.host, unlisted.host]) == [FILE]


@pytest.mark.parametrize(
    ("entry", "url", "is_allowed"),
    [
        ("Photos.test", "https://PHOTOS.test:8443/a", True),
        ("photos.test:443", "https://photos.test/a", True),
        ("photos.test:443", "http://photos.test/a", False),
        ("photos.test", "https://cdn.photos.test/a", False),
        ("photos.test", "https://photos.test.other.test/a", False),
        ("photos.test", "https://other.test/#photos.test", False),
        ("*.photos.test", "https://a.cdn.photos.test/a", True),
        ("*.photos.test", "https://myphotos.test/a", False),
        ("bücher.test", "https://xn--bcher-kva.test/a", True),
        ("[::1]:81", "http://[::1]:81/a", True),
    ],
)
def test_what_an_entry_of_the_list_stands_for(entry, url, is_allowed):
    assert web.HostPattern.parse(entry).matches(httpx2.URL(url)) == is_allowed


def test_a_server_takes_several_hosts_after_one_flag_but_run_keeps_its_prompt():
    words = ["model", "--allowed-media-domains", "a.test", "b.test", "--max_seq_len", "64"]
    assert serve.make_context("serve", [*words]).params["allowed_media_domains"] == "a.test,b.test"
    assert run.make_context("run", [*words]).params["prompt"] == "b.test"


def test_a_wrong_option_is_refused_at_the_start(tmp_path):
    for entry in ("https://photos.test", "photos.test/cats", "*", ""):
        with pytest.raises(ConfigError, match="write a host"):
            read(hosts=[entry])
    with pytest.raises(ConfigError, match="is not a folder"):
        read(folder=tmp_path / "missing")


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (reply(404), "status 404"),
        (redirect("/a"), "redirected more than 5 times"),
        (redirect("file:///a"), "URL that is not valid"),
        (reply(200, Content_Length=2**40), "has more than 2000 bytes"),
        (without_end(b"HTTP/1.0 200 OK\r\n\r\n", FILE, 0), "has more than 2000 bytes"),
        (reply(200, FILE, Content_Encoding="gzip"), "compressed"),
        (reply(200, FILE, Content_Length=1001), "could not be downloaded"),
        (lambda handler: handler.wfile.write(b"not HTTP\r\n\r\n"), "could not be downloaded"),
    ],
    ids=range(8),
)
def test_a_host_that_misbehaves(monkeypatch, host, page, cause):
    monkeypatch.setattr(reader, "MAX_IMAGE_BYTES", 2000)
    host.pages["/a"] = page
    assert cause in refusal(f"{host.url}/a", hosts=[host.host])


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nSlow: ", b"HTTP/1.0 200 OK\r\n\r\n"], ids=["headers", "body"])
def test_a_reply_that_trickles_in_is_given_up(monkeypatch, host, start):
    monkeypatch.setattr(web, "DOWNLOAD_SECONDS", 0.1)
    host.pages["/a"] = without_end(start, b"a", 0.01)
    assert "did not arrive within the 0.1 s" in refusal(f"{host.url}/a", hosts=[host.host])


def test_a_certificate_is_checked(monkeypatch):
    authority = trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trusting)
    with ImageHost({"/a": FILE}, tls) as host:
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(f"{host.url}/a", hosts=[host.host])
        monkeypatch.setattr(web, "_certificates", lambda: trusting)
        assert read(f"{host.url}/a", hosts=[host.host]) == [FILE]


@pytest.fixture
def folder(tmp_path):
    """It is allowed. Beside it is a folder whose name begins alike."""
    for name in ("photos/été 1/a", "photos-private/a"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(FILE)
    return tmp_path / "photos"


def test_links_are_followed_as_long_as_they_end_in_the_folder(folder, tmp_path):
    (folder / "latest").symlink_to("été 1")
    (tmp_path / "alias").symlink_to(folder)
    urls = (folder / "été 1/a").as_uri(), f"file://{folder}/été 1/a", f"file://localhost{tmp_path}/alias/latest/a"
    assert read(*urls, folder=tmp_path / "alias") == [FILE] * 3


def test_nothing_is_told_of_a_file_outside_the_folder(folder):
    (folder / "file").symlink_to("../photos-private/a")
    (folder / "folder").symlink_to("../photos-private")
    paths = "-private/a", "-private/missing", "/../photos-private/a", "/%2e%2e/photos-private/a", "/file", "/folder/a"
    said = {refusal(f"file://{folder}{path}", folder=folder) for path in paths}
    assert said == {"image 1 is not in the folder that allowed_local_media_path allows"}


def test_a_link_that_appears_after_the_check_is_not_followed(monkeypatch, folder):
    def swap_and_read(*arguments):
        (folder / "été 1").rename(folder / "old")
        (folder / "été 1").symlink_to("../photos-private")
        return plain_read(*arguments)

    plain_read = local._read_without_links
    monkeypatch.setattr(local, "_read_without_links", swap_and_read)
    assert "cannot be read" in refusal((folder / "été 1/a").as_uri(), folder=folder)


def test_only_regular_files_within_the_limits_are_read(monkeypatch, folder):
    os.mkfifo(folder / "pipe")
    causes = {"pipe": "not a regular file", "": "not a regular file", "missing": "No such file", "a%00": "absolute"}
    for name, cause in causes.items():
        assert cause in refusal(f"file://{folder}/{name}", folder=folder)
    url = (folder / "été 1/a").as_uri()
    monkeypatch.setattr(reader, "MAX_TOTAL_BYTES", 2 * len(FILE))
    assert "over 2000 bytes together" in refusal(url, url, url, folder=folder)
    monkeypatch.setattr(reader, "MAX_IMAGE_BYTES", len(FILE) - 1)
    assert "more than 999 bytes" in refusal(url, folder=folder)
