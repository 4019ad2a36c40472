import hashlib

from tests.pictures import encoded, picture
from tests.store_bench import Bench
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.start import connect
from tokenspool.web.http.services import images
from tokenspool.web.http.services.images import ImageReader


def test_a_stored_image_is_not_decoded_again_for_its_key_but_is_for_another(
    deployment, monkeypatch
):
    deployment.redis()
    bench, decoded = Bench(connect(deployment.redis_url)), []
    monkeypatch.setattr(images, "_measure", lambda data: decoded.append(data) or (20, 10))
    reader = ImageReader(bench.redis, ApiSettings())
    bench.submit(images=[first := reader.inline("", encoded(picture()))])
    assert first.digest == hashlib.sha256(picture()).hexdigest()
    assert (reader.inline("", encoded(picture())), len(decoded)) == (first, 1)
    assert (reader.inline("bob", encoded(picture())), len(decoded)) == (first, 2)
