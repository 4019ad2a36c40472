"""How large, and how many, the images of a request may be."""

MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 80_000_000
MAX_CHECK_SECONDS = 20
MAX_IMAGES = 500
# The rest are limits for all of one request's images together.
MAX_REQUEST_BYTES = 512 * 2**20
MAX_REQUEST_PIXELS = 2_000_000_000
MAX_FETCHED_BYTES = 64 * 2**20
MAX_IMAGES_TIMES_CHOICES = 4096
