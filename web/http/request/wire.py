"""What answers and webhooks write alike: JSON, and a job's id under a dialect's prefix."""

import json
from json.encoder import encode_basestring_ascii

# ASCII, because some clients also end a line at U+2028 or U+0085.
wire_json = json.JSONEncoder(allow_nan=False).encode
wire_text = encode_basestring_ascii  # the same for a string, at a third of the cost


def public_id(prefix: str, job_id: str) -> str:
    return prefix + job_id.removeprefix("job_")


def response_id(job_id: str) -> str:
    return public_id("resp_", job_id)
