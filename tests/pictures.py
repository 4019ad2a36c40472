"""Image files for tests, and a scripted model that takes them."""

import base64
import io
from dataclasses import replace

from PIL import Image
from tokenizers import AddedToken, Tokenizer

from tokenspool.tasks.images.pixels import upright_rgb
from tokenspool.tasks.models.model import Model
from tokenspool.tasks.models.vision import Vision

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255,) * 3}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '(<image>)' }}{% endfor %}"
    "{% endif %};{% endfor %}"
)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def picture(colour="red", size=(20, 10), kind="PNG", **options):
    return saved(Image.new("RGB", size, COLOURS[colour]), kind, **options)


def encoded(data):
    return base64.b64encode(data).decode()


def inline(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(data)}"}}


def describe(data):
    """Say an image's upright size, and the nearest colour to its top left corner's."""
    image = upright_rgb(data)
    corner = image.getpixel((0, 0))
    gap = {n: sum(abs(a - b) for a, b in zip(c, corner, strict=True)) for n, c in COLOURS.items()}
    return f"{min(gap, key=gap.get)}:{image.width}x{image.height}"


def with_vision(model, template=TEMPLATE):
    """An image gets a token for each 10 by 10 pixels, which as in Gemma 3 is not special."""
    tokenizer = Tokenizer.from_str(model.identity.tokenizer)
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.add_tokens([AddedToken("<row>", normalized=False)])
    row = tokenizer.token_to_id("<row>")
    vision = Vision("lines", "<image>", "<row>", row, edge=10, longest_edge=200)
    identity = replace(model.identity, tokenizer=tokenizer.to_str(), vocabulary_size=row + 1)
    return Model(replace(model.name, chat_template=template, vision=vision), identity)
