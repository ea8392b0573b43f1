"""Where images may come from, and how those that are damaged or too large are refused."""

import io
import random
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image, ImageOps

from engine import EngineArgs, EngineError
from engine.frontend.images.sources import ImageSources
from engine.frontend.images.tiles import decode
from tests.engine.image_cases import data_url, image_bytes, noise

PNG = image_bytes(noise(30, 20))
DEFAULT = ImageSources(frozenset(), None)
LOOPBACK = ImageSources(frozenset({"127.0.0.1"}), None)


@pytest.fixture
def site():
    """Yields the URL of a web server, and the paths that it has been asked for."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            other_name = f"http://localhost:{self.server.server_port}/image"
            redirects = {"/moved": "/image", "/elsewhere": other_name, "/loop": "/loop"}
            self.send_response(302 if self.path in redirects else 200 if self.path == "/image" else 404)
            self.send_header("Location", redirects.get(self.path, ""))
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            """The test's output stays clean."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", paths
        server.shutdown()


def refusal(sources, url, max_bytes=1 << 20):
    with pytest.raises(EngineError) as caught:
        sources.read(url, max_bytes)
    return str(caught.value)


def test_by_default_only_data_urls_work(site, tmp_path):
    url, paths = site
    (tmp_path / "image.png").write_bytes(PNG)
    assert DEFAULT.read(data_url(PNG), len(PNG)) == PNG
    assert "allowed_media_domains" in refusal(DEFAULT, f"{url}/image") and not paths
    assert "allowed_local_media_path" in refusal(DEFAULT, (tmp_path / "image.png").as_uri())
    assert "expected one such as data:" in refusal(DEFAULT, str(tmp_path / "image.png"))
    assert "not valid base64" in refusal(DEFAULT, "data:image/png;base64,é!")
    assert "expected data:image/png;base64," in refusal(DEFAULT, "data:image/png,abc")
    assert "at most" in refusal(DEFAULT, data_url(PNG), len(PNG) - 1)


def test_images_are_fetched_only_from_the_allowed_domains(site):
    url, paths = site
    assert LOOPBACK.read(f"{url}/image", len(PNG)) == LOOPBACK.read(f"{url}/moved", len(PNG)) == PNG
    assert "at most" in refusal(LOOPBACK, f"{url}/image", 10)
    assert "404" in refusal(LOOPBACK, f"{url}/absent")
    assert "could not be fetched" in refusal(LOOPBACK, f"{url}/loop")
    assert "could not be fetched" in refusal(LOOPBACK, f"{url}/a b")
    paths.clear()
    for refused in f"{url}/elsewhere", url.replace("//", "//user@"), url.replace("127.0.0.1", "localhost"):
        assert "allowed_media_domains" in refusal(LOOPBACK, refused)
    assert paths == ["/elsewhere"]


def test_files_are_read_only_within_the_allowed_folder(tmp_path):
    allowed = tmp_path.resolve() / "allowed"
    allowed.mkdir()
    for path in allowed / "an image.png", tmp_path / "outside.png":
        path.write_bytes(PNG)
    (allowed / "link.png").symlink_to(tmp_path / "outside.png")
    sources = ImageSources(frozenset(), allowed)
    assert sources.read((allowed / "an image.png").as_uri(), len(PNG)) == PNG
    for name in "../outside.png", "link.png", "absent.png", "", "%00":
        assert "not a readable file within" in refusal(sources, f"{allowed.as_uri()}/{name}")


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": "example.com"},
        {"allowed_local_media_path": "no such folder"},
        {"limit_mm_per_prompt": {"image": -1}},
        {"limit_mm_per_prompt": {"images": 1}},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(EngineError, match=next(iter(options))):
        EngineArgs.from_dict(options)


def test_an_image_is_turned_upright_and_put_on_white():
    image, exif = noise(30, 20), Image.Exif()
    exif[0x0112] = 6  # this orientation asks for a quarter turn clockwise
    assert np.array_equal(decode(image_bytes(image, exif=exif)), np.rot90(image, -1))
    assert decode(image_bytes(Image.new("RGBA", (1, 1), (0, 0, 0, 0)))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_followed_as_pillow_follows_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = image_bytes(noise(3, 2), exif=exif)
    assert np.array_equal(decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_unusual_or_unreadable_exif_data_does_not_spoil_a_good_image():
    image = noise(30, 20)
    quarter_turn = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    unusual = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + quarter_turn + resolution_as_text + bytes(4)
    assert np.array_equal(decode(image_bytes(image, exif=unusual)), np.rot90(image, -1))
    assert np.array_equal(decode(image_bytes(image, exif=b"Exif\0\0unreadable")), image)


def test_16_bits_of_grey_are_scaled_and_not_clipped():
    image = Image.fromarray(np.array([[0, 1000, 32768, 65535]], np.uint16))
    assert np.asarray(decode(image_bytes(image)))[0].tolist() == [[grey] * 3 for grey in (0, 3, 128, 255)]
    assert np.asarray(decode(image_bytes(image, transparency=1000)))[0, :, 0].tolist() == [0, 255, 128, 255]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [7100, 10_000, 2**30])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    with pytest.raises(EngineError, match="over 50000000 pixels"):
        decode(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])


def test_another_format_is_refused():
    with pytest.raises(EngineError, match="PNG, JPEG, WEBP, GIF"):
        decode(image_bytes(noise(3, 3), "TIFF"))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_gives_an_image_or_a_clear_error(image_format):
    data, generator = image_bytes(noise(30, 20), image_format), random.Random(0)
    assert decode(data).size == (30, 20)
    with pytest.raises(EngineError, match=r"damaged|not an image"):
        decode(data[: len(data) // 2])
    for _ in range(30):
        damaged = bytearray(data)
        damaged[generator.randrange(100)] ^= 1 << generator.randrange(8)
        try:
            assert decode(bytes(damaged)).mode == "RGB"
        except EngineError as error:
            assert str(error).startswith("it ")
