"""Images over HTTP, on one server of a tiny Qwen2.5-VL."""

import base64
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import httpx
import openai
import psutil
import pytest
from PIL import Image

from tests.support.chats import cut_short, image_part, said
from tests.support.image_server import head, serving_images
from tests.support.servers import CHAT, COMPLETIONS, HELLO, error_of, serving, wait_until
from tests.support.tiny_llm import greedy, open_llm
from tests.support.tiny_tokenizers import BOS
from tests.support.vision import QWEN_IMAGE, data_url, file_bytes, random_image, write_tiny_qwen_vl
from tokenmill.engine.visuals.studio import count_painters
from tokenmill.server.limits import FETCHES_PER_REQUEST, FILES_HELD

BRIEF = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
LARGEST = 2**18  # of a body and of a file
NEVER = [3600]  # an answer that does not come


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_tiny_qwen_vl(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def shared_server(qwen, small):
    flags = (
        *("--max-body-size", LARGEST, "--max-image-bytes", LARGEST, "--max-image-pixels", 4096**2),
        *("--allow-private-media-urls", "--media-fetch-timeout", 600, "--access-log"),
    )
    with serving(qwen, *small, *flags, OMP_NUM_THREADS="1") as server:
        yield server
        assert "base64" not in server.log and "Traceback" not in server.log


@pytest.fixture
def web():
    with serving_images() as server:
        yield server


@pytest.fixture
def has_begun_decoding(server):
    sign = server.controls / "decoding"
    sign.unlink(missing_ok=True)
    return sign.exists


def as_url(data):
    return "data:image/jpeg;base64," + base64.b64encode(data).decode()


def padded(size):
    """A small picture in a large file."""
    return file_bytes(random_image(56, 56), "JPEG").ljust(size, b"\0")


def aborts(server):
    return server.metric("request_success_total", finished_reason="abort")


def test_the_client_gets_what_llm_gives(server, qwen, web):
    """T3, too."""
    video = {"type": "video", "video": [data_url(random_image(60, 60, n)) for n in range(3)]}
    image = random_image(230, 220, 1)  # too large to go inside its message
    options = {"mm_processor_kwargs": {"fps": 0.5}}
    with open_llm(qwen, max_model_len=256) as llm:
        chat = [said("the cat", image, video)]
        [expected] = llm.chat(chat, greedy(max_tokens=3, logprobs=0), **options)
    answer = expected.outputs[0]

    for source in (image, image_part(web.add(file_bytes(image)))):
        request = {"model": server.name, "messages": [said("the cat", source, video)], "n": 2}
        whole = server.client.chat.completions.create(
            **request, logprobs=True, extra_body=BRIEF | options | {"add_special_tokens": True}
        )
        assert whole.prompt_token_ids == expected.prompt_token_ids
        assert whole.prompt_token_ids.count(BOS) == 1
        for choice in whole.choices:
            score = sum(each.logprob for each in choice.logprobs.content)
            assert choice.token_ids == answer.token_ids
            assert score == pytest.approx(answer.cumulative_logprob, abs=1e-3)
        chunks = server.stream(CHAT, **request | BRIEF | options | {"n": 1})
        assert [t for c in chunks for t in c["choices"][0].get("token_ids", [])] == answer.token_ids
        counted = server.answer("/tokenize", **request, **options)
        assert counted["tokens"] == expected.prompt_token_ids
        assert counted["count"] == whole.usage.prompt_tokens
    assert not any(
        "libtorch" in each.path for each in psutil.Process(server.process.pid).memory_maps()
    )


def test_only_the_same_image_reuses_a_prefix(server):
    """V1."""

    def ask(image, **body):
        reply = server.chat([said(image, "the cat sat " * 4)], logprobs=True, **BRIEF, **body)
        score = sum(each["logprob"] for each in reply["choices"][0]["logprobs"]["content"])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], score

    a, b = random_image(168, 112, 11), random_image(168, 112, 12)
    (first, score), (other, other_score), (again, same_score) = ask(a), ask(b), ask(a)
    assert first == other == 0 and again >= 32
    assert same_score == pytest.approx(score, abs=1e-4) != other_score
    assert ask(image_part(data_url(a, "BMP")))[0] == again
    assert ask(a, mm_processor_kwargs={"max_pixels": 112 * 112})[0] == 0
    grey = [Image.new("RGB", size, "grey") for size in [(168, 112), (112, 168)]]
    assert [ask(each)[0] for each in grey] == [0, 0]  # equal ids and bytes, but not shapes


def test_a_placeholder_in_the_text_is_an_ordinary_token(server):
    """V5."""
    image, stray = random_image(56, 56), {"role": "assistant", "content": QWEN_IMAGE}
    plain = server.chat([said(image), stray | {"content": "abc"}], **BRIEF)
    marked = server.chat([said(image), stray], **BRIEF)
    assert marked["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]
    assert server.chat([stray], **BRIEF)["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(
    "size, tokens", [((1, 1), 1), ((26, 28), 1), ((150, 1), 13), ((4096, 4096), 64)]
)
def test_tiny_thin_and_huge_images_are_resized(server, size, tokens):
    """V4."""
    reply = server.chat([said(Image.new("1", size))], **BRIEF)
    assert reply["usage"]["prompt_tokens"] == len("user: \nassistant:") + 3 + tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_image_gets_a_400_that_names_it_and_harms_no_other(server, web, stream):
    """V4."""
    good = [said(random_image(56, 56))]
    expected = server.chat(good, **BRIEF)["choices"]
    with socket.socket() as closed, ThreadPoolExecutor(1) as other_client:
        closed.bind(("127.0.0.1", 0))
        reasons = {
            as_url(cut_short()): "(data: URL): the JPEG file is damaged",
            as_url(b"a" * 999): "not an image",
            "data:image/png;base64,@@@@": "base64",
            data_url(random_image(300, 1)): "300x1",
            data_url(Image.new("1", (4097, 4096))): "max_image_pixels",
            web.add(cut_short()): "damaged",
            web.add(padded(LARGEST + 1)): "max_image_bytes",
            f"{web.origin}/gone?key=secret": "404",
            f"http://127.0.0.1:{closed.getsockname()[1]}/a.png": "/a.png",
            "file:///picture.png": "allowed_local_media_path",
            "picture.png": "must be a URL",
        }
        for url, reason in reasons.items():
            other = other_client.submit(server.chat, good, **BRIEF)
            messages = [*HELLO, said(random_image(30, 30), image_part(url))]
            message = error_of(server.post(CHAT, messages=messages, stream=stream))
            assert message.startswith("image 1 of message 1 (") and reason in message
            assert len(message) < 300 and "secret" not in message
            assert other.result()["choices"] == expected


def test_requests_that_cannot_have_images_or_hold_them(server):
    url = data_url(random_image(224, 224), "JPEG")
    with pytest.raises(openai.BadRequestError, match="at most 32 images"):
        server.client.chat.completions.create(
            model=server.name, messages=[said(*[image_part(url)] * 33)]
        )
    long = [said(*[image_part(url)] * 17)]
    assert "max_pixels" in error_of(server.post(CHAT, messages=long))
    assert server.answer("/tokenize", messages=long)["count"] > 1024
    assert "image 0" in error_of(
        server.post(CHAT, messages=[said(image_part(url))], truncate_prompt_tokens=9)
    )
    for source in (5, [url], {"url": {"url": url}}, {"url": None}):
        part = {"type": "image_url", "image_url": source}
        assert url[30:60] not in error_of(server.post(CHAT, messages=[said(part)]))
    for name in ("multi_modal_data", "mm_processor_kwargs"):
        assert "messages" in error_of(server.post(COMPLETIONS, prompt="a", **{name: {"a": 1}}))


def test_the_schema_describes_images(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert "image_url" in json.dumps(schemas["Message"])
    for name in ("ChatRequest", "TokenizeRequest"):
        assert "mm_processor_kwargs" in schemas[name]["properties"]


def test_slow_urls_hold_up_neither_text_nor_other_images(server, web):
    """F6."""
    slow = [said(*[image_part(web.add(NEVER))] * 30)]
    with ExitStack() as clients:
        for stream in (False, True, True):
            clients.enter_context(server.send_raw(CHAT, messages=slow, stream=stream))
        wait_until(lambda: len(web.requests) == 3 * FETCHES_PER_REQUEST)
        with serving_images() as other:
            quick = image_part(other.add(file_bytes(random_image(56, 56))))
            for messages in (HELLO, [said(random_image(56, 56), quick)]):
                assert server.chat(messages, **BRIEF)["usage"]["completion_tokens"] == 3


def test_nothing_more_is_fetched_for_a_client_that_has_left(server, web):
    """F3."""
    data = file_bytes(random_image(56, 56))
    held = web.add([head(), data, *NEVER])  # ends, with a whole image, when the connection closes
    with server.send_raw(CHAT, messages=[said(*[image_part(held)] * 30)]):
        wait_until(lambda: len(web.requests) == FETCHES_PER_REQUEST)
    server.chat(**BRIEF)  # by which time the server has seen it leave
    web.closing.set()
    server.chat([said(random_image(56, 56))], **BRIEF)
    assert len(web.requests) == FETCHES_PER_REQUEST


@pytest.mark.parametrize("stage", ["hold-decoding", "hold", "slow"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_aborted_at_any_stage(server, has_begun_decoding, stage, stream):
    """F3."""
    before, body = aborts(server), {"max_tokens": 900, "ignore_eos": True, "stream": stream}
    with server.control(stage):
        with server.send_raw(CHAT, messages=[said(random_image(99, 99))], **body):
            if stage == "slow":
                wait_until(lambda: server.metric("num_requests_running"))
            else:
                wait_until(has_begun_decoding)
        wait_until(lambda: aborts(server) == before + 1)


def test_files_that_wait_are_bounded_and_given_back(server, web, has_begun_decoding):
    """F6: while no image can be decoded, text flows, and more images are told to come again."""
    part = image_part(web.add(padded(LARGEST)))
    half = [said(*[part] * (FILES_HELD // 2 + 1))]
    with server.control("hold-decoding"):
        before = aborts(server)
        with server.send_raw(CHAT, messages=half, **BRIEF) as waiting:
            wait_until(has_begun_decoding)
            refusal = server.post(CHAT, messages=half, **BRIEF)
            assert "too many images" in error_of(refusal, 429) and refusal.headers["retry-after"]
            assert server.metric("num_requests_waiting") == 1
            assert httpx.get(f"{server.url}/health").status_code == 200
            assert server.stream(CHAT, messages=HELLO, **BRIEF)
            assert not select.select([waiting], [], [], 0)[0]
        wait_until(lambda: aborts(server) == before + 1)
    video = {"type": "video", "video": [part["image_url"]["url"]] * (FILES_HELD + 1)}
    assert "images have more than" in error_of(server.post(CHAT, messages=[said(video)]))
    server.chat([said(*[part] * (FILES_HELD - 1))], **BRIEF)


@pytest.mark.slow
def test_many_huge_images_at_once_take_bounded_memory(server):
    """V4: 24 of them would take 1.5 GiB, were they all decoded at once."""
    messages = [said(*[image_part(data_url(Image.new("L", (4096, 4096), 99)))] * 2)]
    process, peak = psutil.Process(server.process.pid), 0
    before = process.memory_info().rss
    with ThreadPoolExecutor(12) as clients:
        replies = [clients.submit(server.chat, messages, **BRIEF) for _ in range(12)]
        while not all(each.done() for each in replies):
            assert server.http.get("/health").status_code == 200
            peak = max(peak, process.memory_info().rss)
            wait(replies, timeout=0.05)
    assert all(each.result()["usage"]["completion_tokens"] == 3 for each in replies)
    assert peak - before < count_painters() * 110 * 2**20
