"""A real vision model and real pictures, through the official client."""

import base64
from pathlib import Path

import matplotlib
import pytest
import torch
import transformers
from PIL import Image

from tests.support.chats import image_part, said
from tests.support.servers import serving
from tests.support.tiny_models import SMOLVLM

pytestmark = pytest.mark.slow

SAMPLES = Path(matplotlib.get_data_path()) / "sample_data"
PORTRAIT, LOGO = SAMPLES / "grace_hopper.jpg", SAMPLES / "logo2.png"
WHOLE = {"do_image_splitting": False}
MAX_TOKENS = 40


@pytest.fixture(scope="module")
def server():
    flags = "--dtype", "float32", "--device", "cpu", "--kv-cache-memory-bytes", "256MiB"
    with serving(SMOLVLM, *flags, "--max-model-len", 4096, rigged=False) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)

    def answer(paths, question, options):
        chat = [said(*[{"type": "image"}] * len(paths), question)]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(
            text=text, images=list(map(on_white, paths)), return_tensors="pt", **options
        )
        [ids] = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS).tolist()
        return inputs.input_ids[0].tolist(), ids[inputs.input_ids.shape[1] :]

    return answer


def on_white(path):
    with Image.open(path) as image:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def url_of(path):
    return f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}"


@pytest.mark.parametrize(
    "paths, question, options, words",
    [
        ([PORTRAIT], "Describe this image.", {}, ["military", "flag"]),
        ([LOGO], "What does this logo say?", {}, ["matpl"]),  # the model misreads the rest
        ([PORTRAIT], "What is the person wearing?", WHOLE, ["shirt", "tie", "cap"]),
        ([PORTRAIT, LOGO], "Describe the first image, and then the second.", {}, []),
        ([LOGO, PORTRAIT], "What is in these two images?", WHOLE, []),
    ],
)
def test_pictures_are_described_in_transformers_words(
    server, reference, paths, question, options, words
):
    reply = server.client.chat.completions.create(
        model=SMOLVLM,
        messages=[said(*(image_part(url_of(path)) for path in paths), question)],
        temperature=0,
        max_tokens=MAX_TOKENS,
        extra_body={"return_token_ids": True, "mm_processor_kwargs": options},
    )
    [choice] = reply.choices
    print(f"{reply.usage.prompt_tokens} tokens, {question} {choice.message.content!r}")
    assert (reply.prompt_token_ids, choice.token_ids) == reference(paths, question, options)
    assert all(word in choice.message.content.lower() for word in words)
