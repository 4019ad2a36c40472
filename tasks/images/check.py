"""A program for `confined.call`, which measures an image file and proves that it decodes."""

from PIL import Image, UnidentifiedImageError

from tokenspool.tasks import confined
from tokenspool.tasks.images.limits import MAX_CHECK_SECONDS, MAX_IMAGE_PIXELS
from tokenspool.tasks.images.pixels import open_image, turn_of

SIDEWAYS = {
    Image.Transpose[name] for name in ("TRANSPOSE", "TRANSVERSE", "ROTATE_90", "ROTATE_270")
}
DAMAGED = "its file is damaged or cut short. Save it again"


def measure(data: bytes) -> tuple[int, int] | str:
    """Return the upright width and height, or why the file is refused."""
    try:
        image = open_image(data)
        width, height = image.size
        if width * height > MAX_IMAGE_PIXELS:
            limit = f"the limit is {MAX_IMAGE_PIXELS:,} pixels"
            return f"it is {width:,} by {height:,}, and {limit}. Scale it down"
        image.draft(None, (1, 1))  # All of a JPEG is still read, in a fraction of the time.
        image.load()
        return (height, width) if turn_of(image) in SIDEWAYS else (width, height)
    except UnidentifiedImageError:
        if data.startswith((b"\xff\xd8", b"\x89PNG", b"GIF8")) or data[8:12] == b"WEBP":
            return DAMAGED
        return "its file is not a JPEG, PNG, WebP or GIF. Convert it to one of those"
    except Exception:
        return DAMAGED


if __name__ == "__main__":
    Image.MAX_IMAGE_PIXELS = None  # `measure` has a lower limit, and a clearer message.
    Image.init()  # Or each call would import the formats again.
    confined.serve(measure, MAX_CHECK_SECONDS)
