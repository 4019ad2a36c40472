"""A program that measures the image files on its input, and proves that they can be decoded.

Each file comes after a line with its length. Each answer is a line of JSON: the upright width and
height, or why the file is refused.
"""

import contextlib
import json
import resource
import signal
import sys

from PIL import Image, UnidentifiedImageError

from tokenspool.tasks.images.limits import MAX_IMAGE_PIXELS
from tokenspool.tasks.images.pixels import open_image, turn_of

MAX_MEMORY_BYTES = 2 * 2**30
SIDEWAYS = {
    Image.Transpose[name] for name in ("TRANSPOSE", "TRANSVERSE", "ROTATE_90", "ROTATE_270")
}
DAMAGED = "its file is damaged or cut short. Save it again"


def measure(data: bytes) -> tuple[int, int] | str:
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


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # This process ends when its stdin closes.
    for name, limit in {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: MAX_MEMORY_BYTES}.items():
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(name, (limit, limit))
    Image.MAX_IMAGE_PIXELS = None  # `measure` has a lower limit, and a clearer message.
    print(flush=True)  # An empty line tells the parent that this process is ready.
    for line in sys.stdin.buffer:
        print(json.dumps(measure(sys.stdin.buffer.read(int(line)))), flush=True)


if __name__ == "__main__":
    main()
