"""A video server on the loopback interface, whose frames encode their index."""

import base64
import io
import itertools
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
from PIL import Image

TIMEOUT = 60  # Seconds. Only a failing test waits for it.
FPS = 25
USER_INFO = "alice:s3cret"
SECRETS = ("alice", "s3cret", "streamkey", "t0ken")
_BIT_COUNT = 16


def create_frame(index):
    """Return pixels [32, 128, 3] with one black or white stripe for each bit of `index`."""
    bits = (index >> np.arange(_BIT_COUNT)) & 1
    return np.tile(np.uint8(255 * bits).repeat(8)[None, :, None], (32, 1, 3))


def read_frame_index(image):
    return int((np.asarray(image)[16, 4::8, 0] > 128) @ (1 << np.arange(_BIT_COUNT)))


def encode_video(indices, format_name, **options):
    """Yield the chunks that FFmpeg writes for H.264 frames with these indices."""
    chunks = []
    sink = SimpleNamespace(write=lambda data: chunks.append(bytes(data)))
    with av.open(sink, "w", format_name, container_options={"flush_packets": "1", **options}) as container:
        stream = container.add_stream("h264", FPS, {"tune": "zerolatency", "x264-params": "keyint=5:repeat-headers=1"})
        stream.codec_context.width, stream.codec_context.height = 128, 32
        for index in indices:
            frame = av.VideoFrame.from_ndarray(create_frame(index))
            frame.pts, frame.time_base = index, Fraction(1, FPS)
            container.mux(stream.encode(frame))
            yield from chunks
            chunks.clear()
        container.mux(stream.encode())
    yield from chunks


class Connection(socketserver.StreamRequestHandler):
    """One client. The server's `respond` function receives it."""

    timeout = TIMEOUT

    def handle(self):
        self.index = next(self.server.connection_counter)
        with suppress(OSError):  # The client has disconnected.
            self.server.respond(self)

    def read_request(self):
        """Return the method, the target and the headers of the next HTTP or RTSP request."""
        lines = list(itertools.takewhile(bool, (line.decode().strip() for line in self.rfile)))
        if not lines:
            raise ConnectionResetError
        return *lines[0].split()[:2], dict(line.split(": ", 1) for line in lines[1:])

    def send_response(self, status, headers=None, body=b""):
        fields = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        self.wfile.write(f"{status}\r\n{fields}\r\n".encode() + body)

    def start_http_stream(self, content_type="application/octet-stream"):
        self.read_request()
        self.send_response("HTTP/1.0 200 OK", {"Content-Type": content_type})

    def start_mjpeg_stream(self):
        self.start_http_stream("multipart/x-mixed-replace; boundary=frame")

    def send_jpegs(self, indices):
        for index in indices:
            Image.fromarray(create_frame(index)).save(file := io.BytesIO(), "JPEG")
            headers = {"Content-Type": "image/jpeg", "Content-Length": file.tell()}
            self.send_response("--frame", headers, file.getvalue() + b"\r\n")

    def send_rtsp_stream(self, indices):
        """Require USER_INFO, negotiate RTP over this connection, and send the frames."""
        description = b"v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\n"
        method = None
        while method != "PLAY":
            method, _, request = self.read_request()
            status, body = "200 OK", description if method == "DESCRIBE" else b""
            headers = {"CSeq": request["CSeq"], "Session": "1", "Transport": "RTP/AVP/TCP;unicast;interleaved=0-1"}
            if request.get("Authorization") != f"Basic {base64.b64encode(USER_INFO.encode()).decode()}":
                status, body, headers["WWW-Authenticate"] = "401 Unauthorized", b"", 'Basic realm="test"'
            self.send_response(f"RTSP/1.0 {status}", headers | {"Content-Length": len(body)}, body)
        for packet in encode_video(indices, "rtp", packetsize="1400", rtpflags="skip_rtcp"):
            self.wfile.write(b"$\0" + struct.pack(">H", len(packet)) + packet)

    def generate_indices(self, start=0):
        """Yield consecutive frame indices, at most 200 a second, until the server stops."""
        return itertools.takewhile(lambda _: not self.server.stop_event.wait(0.005), itertools.count(start))


@contextmanager
def run_server(respond, scheme="http", tls_context=None):
    """Call `respond` with each Connection in a thread, and yield the server's URL, which has all of SECRETS."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.respond, server.connection_counter, server.stop_event = respond, itertools.count(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{scheme}://{USER_INFO}@127.0.0.1:{server.server_address[1]}/streamkey?token=t0ken"
        finally:
            server.stop_event.set()
            server.shutdown()
