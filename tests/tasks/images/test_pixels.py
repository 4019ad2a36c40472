import random
import struct
import zlib

import pytest
from PIL import Image, ImageOps

from tests.pictures import describe, picture, saved
from tokenspool.tasks.images.check import measure
from tokenspool.tasks.images.pixels import open_image, upright_rgb


def noise(size=(48, 32)):
    return Image.frombytes("RGB", size, random.Random(1).randbytes(3 * size[0] * size[1]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_its_exif_says_and_measured_so(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(), kind, exif=exif)
    ours, wanted = upright_rgb(data), ImageOps.exif_transpose(open_image(data))
    assert ours.tobytes() == wanted.tobytes() == ImageOps.exif_transpose(ours).tobytes()
    assert measure(data) == ours.size == ((32, 48) if orientation > 4 else (48, 32))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("RGBA", (4, 2), (0, 0, 0, 0))), "white"),
        (saved(Image.new("LA", (4, 2), (0, 0))), "white"),
        (saved(Image.new("RGB", (4, 2), "blue"), transparency=(0, 0, 255)), "white"),
        (saved(Image.new("P", (4, 2), 0), "GIF", transparency=0), "white"),
        (saved(Image.new("RGBA", (4, 2), (0, 0, 255, 255)), "WEBP"), "blue"),
        (saved(Image.new("CMYK", (4, 2), (0, 255, 255, 0)), "JPEG"), "red"),
        (saved(Image.new("1", (4, 2), 1)), "white"),
        (picture("green", (4, 2), "JPEG", exif=b"Exif\0\0nonsense"), "green"),
        (picture("red", (4, 2), "GIF", append_images=[Image.new("RGB", (4, 2), "blue")]), "red"),
    ],
    ids=range(9),
)
def test_every_kind_of_pixel_becomes_rgb_on_white(data, colour):
    assert (describe(data), measure(data)) == (f"{colour}:4x2", (4, 2))


def test_a_scan_of_16_bits_keeps_its_greys():
    data = saved(Image.new("I;16", (4, 2), 257 * 100))
    assert upright_rgb(data).getpixel((0, 0)) == (100, 100, 100)


def test_too_many_pixels_are_refused_from_the_header_alone():
    header = b"IHDR" + struct.pack(">IIBBBBB", 10_000, 8001, 8, 2, 0, 0, 0)
    data = picture()[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture()[33:]
    assert "10,000 by 8,001, and the limit is 80,000,000 pixels" in measure(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_whatever_passes_the_check_a_worker_can_decode_to_that_size(kind):
    whole, chance = saved(noise(), kind), random.Random(2)
    assert "damaged" in measure(whole[: len(whole) // 2])
    for _ in range(100):
        data = bytearray(whole)
        data[chance.randrange(chance.choice([200, len(data)]))] = chance.randrange(256)
        if isinstance(size := measure(bytes(data)), tuple) and size[0] * size[1] < 10**6:
            assert upright_rgb(bytes(data)).size == size


@pytest.mark.parametrize(
    "data", [b"", b"%PDF-1.7", picture(kind="TIFF"), picture(kind="BMP")], ids=range(4)
)
def test_another_format_is_refused_with_those_that_are_taken(data):
    assert "not a JPEG, PNG, WebP or GIF" in measure(data)
