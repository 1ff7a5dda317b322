"""Cameras and stream URLs. Streams come from a server on loopback, and cameras are mocked."""

import re
import shutil
import ssl
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing
from itertools import islice, pairwise, takewhile
from pathlib import Path
from types import SimpleNamespace

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rfcn3000.data import live_video
from rfcn3000.data.image_io import find_images, read_image
from rfcn3000.data.streaming import stream_images
from rfcn3000.data.urls import redact_url
from tests.stream_server import FPS, SECRETS, TIMEOUT, encode_video, read_frame_index, run_server

pytestmark = pytest.mark.filterwarnings("ignore:Lost ")
LIVE_FORMATS = {
    "mpegts": {},
    "flv": {},
    "matroska": {"live": "1", "cluster_size_limit": "0"},
    "mp4": {"movflags": "frag_keyframe+empty_moov"},
}


@pytest.fixture(autouse=True)
def _bypass_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def open_source(source, on_error=None, **options):
    return closing(stream_images(source, 64, False, on_error, False, **options))


def raise_error(error):
    raise error


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_no_secret(error):
    while error:
        assert not re.search("|".join(SECRETS), "".join(traceback.format_exception_only(error)))
        error = error.__context__


def send_endless_mjpeg(connection):
    connection.start_mjpeg_stream()
    connection.send_jpegs(connection.generate_indices())


def test_slow_consumer_gets_latest_frame_and_then_the_error():
    is_first_frame_read = threading.Event()

    def respond(connection):
        connection.start_mjpeg_stream()
        indices = connection.generate_indices()
        connection.send_jpegs(takewhile(lambda _: not is_first_frame_read.is_set(), indices))
        connection.send_jpegs(range(9000, 9050))

    with run_server(respond) as url, open_source(url, reconnect_timeout=0) as frames:
        first = next(frames)
        is_first_frame_read.set()
        wait_until(lambda: all(thread.name != "rfcn3000-receiver" for thread in threading.enumerate()))
        latest = next(frames)
        with pytest.raises(ConnectionError, match="reconnect_timeout=0") as error:
            next(frames)
    assert read_frame_index(latest.image) == 9049
    assert latest.frame >= first.frame + 50
    assert latest.time > first.time
    assert_no_secret(error.value)


def test_stream_applies_frame_stride_and_disconnects_when_closed():
    is_disconnected = threading.Event()

    def respond(connection):
        try:
            send_endless_mjpeg(connection)
        finally:
            is_disconnected.set()

    with run_server(respond) as url:
        with open_source(url, frame_stride=3) as stream:
            frames = list(islice(stream, 5))
        assert is_disconnected.wait(TIMEOUT)
    assert all(frame.frame == read_frame_index(frame.image) and frame.frame % 3 == 0 for frame in frames)
    assert all(previous.frame < frame.frame for previous, frame in pairwise(frames))
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+", frames[0].source)
    assert (frames[0].image.size, frames[0].reduced.size) == ((128, 32), (64, 16))


@pytest.mark.parametrize("format_name", [*LIVE_FORMATS, "rtsp"])
def test_stream_reconnects_and_keeps_numbering(format_name):
    def respond(connection):
        if connection.index == 1:  # The first retry fails.
            return
        indices = connection.generate_indices(9000) if connection.index else range(2 * FPS)
        if format_name == "rtsp":
            connection.send_rtsp_stream(indices)
        else:
            connection.start_http_stream()
            connection.wfile.writelines(encode_video(indices, format_name, **LIVE_FORMATS[format_name]))

    with (
        pytest.warns(UserWarning, match=r"^Lost \w+://127\.0\.0\.1:\d+: [\w /]+\. Reconnecting\.$"),
        run_server(respond, "rtsp" if format_name == "rtsp" else "http") as url,
        open_source(url) as frames,
    ):
        frame = next(frame for frame in frames if read_frame_index(frame.image) >= 9000)
    assert frame.frame - (read_frame_index(frame.image) - 9000) == pytest.approx(2 * FPS, abs=5)


def test_stream_reconnects_when_server_stalls(monkeypatch):
    def respond(connection):
        connection.start_mjpeg_stream()
        connection.send_jpegs(connection.generate_indices(9000) if connection.index else range(2 * FPS))
        connection.server.stop_event.wait()

    monkeypatch.setattr(live_video, "_READ_TIMEOUT", 2)
    with run_server(respond) as url, open_source(url) as frames:
        assert any(read_frame_index(frame.image) >= 9000 for frame in frames)


@pytest.mark.parametrize(("corrupt_count", "expected_index"), [(3, 5000), (None, 9000)])
def test_corrupt_frames_are_skipped_until_frame_timeout(corrupt_count, expected_index, monkeypatch):
    def respond(connection):
        connection.start_mjpeg_stream()
        if connection.index == 0:
            connection.send_jpegs(range(5))
            for _ in islice(connection.generate_indices(), corrupt_count):
                connection.send_response("--frame", {"Content-Type": "image/jpeg", "Content-Length": 4}, b"none\r\n")
        connection.send_jpegs(connection.generate_indices(9000 if connection.index else 5000))

    monkeypatch.setattr(live_video, "_FRAME_TIMEOUT", TIMEOUT if corrupt_count else 0.5)
    with run_server(respond) as url, open_source(url) as frames:
        index = next(index for frame in frames if (index := read_frame_index(frame.image)) >= 5000)
    assert expected_index <= index < expected_index + 4000


def test_stream_reports_error_when_reconnect_timeout_expires():
    def respond(connection):
        if connection.index == 0:
            connection.start_mjpeg_stream()
            connection.send_jpegs(range(2 * FPS))

    errors = []
    with run_server(respond) as url, open_source(url, errors.append, reconnect_timeout=0.3) as frames:
        assert list(frames)[-1].frame == 2 * FPS - 1
    [error] = errors
    assert "reconnect_timeout=0.3" in str(error)
    assert_no_secret(error)


def test_hls_segments_are_paced_by_their_timestamps():
    def respond(connection):
        _, target, _ = connection.read_request()
        playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:4,\n/0.ts\n"
        is_segment = target.endswith(".ts")
        body = b"".join(encode_video(range(4 * FPS), "mpegts")) if is_segment else playlist
        content_type = "video/mp2t" if is_segment else "application/vnd.apple.mpegurl"
        connection.send_response("HTTP/1.0 200 OK", {"Content-Type": content_type, "Content-Length": len(body)}, body)

    with run_server(respond) as url, open_source(url) as frames:
        start_time = time.monotonic()
        frame = next(frame for frame in frames if frame.frame >= 10)
        assert time.monotonic() - start_time >= frame.frame / FPS  # A lower bound, which load cannot break.


@pytest.mark.parametrize("format_name", ["mpegts", "mp4"])
def test_url_of_finite_video_yields_every_frame_once(format_name):
    body = b"".join(encode_video(range(40), format_name, **LIVE_FORMATS[format_name]))

    def respond(connection):
        connection.read_request()
        connection.send_response("HTTP/1.0 200 OK", {"Content-Length": len(body)}, body)

    with run_server(respond) as url, open_source(url) as stream:
        frames = list(stream)
    assert [read_frame_index(frame.image) for frame in frames] == list(range(40))
    assert frames[-1].time == pytest.approx(39 / FPS)


@pytest.mark.parametrize(("status", "cause"), [("404 Not Found", "404"), ("200 OK", "not a video")])
def test_first_connection_fails_without_retry_or_credentials(status, cause):
    indices = []

    def respond(connection):
        indices.append(connection.index)
        connection.read_request()
        connection.send_response(f"HTTP/1.0 {status}", {"Content-Length": 6}, b"<html>")

    with run_server(respond) as url, open_source(url) as frames, pytest.raises(ConnectionError, match=cause) as error:
        next(frames)
    assert indices == [0]
    assert_no_secret(error.value)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to create a certificate")
def test_tls_certificate_is_verified_against_ssl_cert_file(tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    subject = "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {subject}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with run_server(send_endless_mjpeg, "https", context) as url:
        with open_source(url) as frames, pytest.raises(ConnectionError, match="Cannot read https"):
            next(frames)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        with open_source(url) as frames:
            assert next(frames).image.size == (128, 32)


def test_wrong_rtsp_password_is_reported_without_credentials():
    with (
        run_server(lambda connection: connection.send_rtsp_stream([]), "rtsp") as url,
        open_source(url.replace("s3cret", "s3cret2")) as frames,
        pytest.raises(ConnectionError, match="401 Unauthorized") as error,
    ):
        next(frames)
    assert_no_secret(error.value)


@pytest.mark.parametrize("url", ["rtsp://alice:s3cret@127.0.0.1/a.mp4", "ftp://alice:s3cret@127.0.0.1/streamkey"])
@pytest.mark.parametrize("convert", [str, Path])
@pytest.mark.parametrize(
    "read", [read_image, find_images, lambda path: list(stream_images([path], 64, False, raise_error, False))]
)
def test_url_in_place_of_file_is_rejected_without_credentials(url, convert, read):
    with pytest.raises(FileNotFoundError, match=r"p://127\.0\.0\.1 .* stream\(\) or track\(\)") as error:
        read(convert(url))
    assert_no_secret(error.value)


@given(
    secret=st.text("Z:/?#@%.&= []1", min_size=1, max_size=8).map("Z{}Z".format),
    host=st.sampled_from(["camera.test", "127.0.0.1:8554", "[::1]:554"]),
    template=st.sampled_from(["{0}:{0}@{1}", "{0}@{1}/live", "{1}/{0}", "{1}?key={0}", "{0}:{0}@{1}/{0}#{0}"]),
)
def test_redact_url_keeps_at_most_the_host(secret, host, template):
    expected = {f"rtsp://{host}", "rtsp://***"} if set(secret) & set("/?#@") else {f"rtsp://{host}"}
    assert redact_url("RTSP://" + template.format(secret, host)) in expected


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("linux", ("/dev/video1", "v4l2")), ("darwin", ("1:none", "avfoundation")), ("win32", ("video=second", "dshow"))],
)
def test_camera_index_opens_device_of_platform(platform, expected, monkeypatch):
    opened, open_container = [], av.open

    def open_test_pattern(name, format, **_):
        opened.append((name, format))
        return open_container("testsrc=size=64x48:rate=100,realtime", format="lavfi")

    media_types = {"first": ["video"], "microphone": ["audio"], "second": ["video"]}
    devices = [SimpleNamespace(name=name, media_types=types) for name, types in media_types.items()]
    monkeypatch.setattr(av, "open", open_test_pattern)
    monkeypatch.setattr(av, "enumerate_input_devices", lambda _: devices)
    monkeypatch.setattr(live_video, "sys", SimpleNamespace(platform=platform))
    with open_source(1) as frames:
        first, second = islice(frames, 2)
    assert (opened, first.source, first.image.size) == ([expected], "camera 1", (64, 48))
    assert first.frame < second.frame
    assert platform != sys.platform or av.ContainerFormat(expected[1], "r").is_input


@pytest.mark.parametrize(("index", "cause"), [(7, "No such file"), (-1, "a camera index must be at least 0")])
def test_missing_camera_is_named_in_error(index, cause, monkeypatch):
    monkeypatch.setattr(av, "open", lambda name, **_: raise_error(av.FileNotFoundError(2, "No such file", name)))
    monkeypatch.setattr(live_video, "sys", SimpleNamespace(platform="linux"))
    with open_source(index) as frames, pytest.raises(ConnectionError, match=f"Cannot read camera {index}: {cause}"):
        next(frames)
