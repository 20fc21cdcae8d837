"""Messages with images, in OpenAI's form."""

from tests.support.vision import data_url, file_bytes, random_image


def image_part(source, **fields):
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def said(*parts, role="user", **fields):
    """A string is a text, a dictionary a part as it is, and anything else an image."""

    def as_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return part if isinstance(part, dict) else image_part(part)

    return {"role": role, "content": list(map(as_part, parts)), **fields}


def cut_short(width=90, height=60):
    """A JPEG file whose header is whole, so that only decoding finds the fault."""
    data = file_bytes(random_image(width, height), "JPEG", quality=95)
    return data[: len(data) * 3 // 4]
