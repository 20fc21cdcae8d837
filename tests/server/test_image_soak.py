import base64
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.chats import image_part, said
from tests.support.image_server import serving_images
from tests.support.servers import CHAT, error_of, serving, wait_until
from tests.support.vision import file_bytes, random_image, write_tiny_qwen_vl

ROUNDS, ROUND = 10, 200
PADDING = 2**18  # so that a file that is kept shows, as 150 KB of pixels do


def send(server, web, seed):
    chance = random.Random(seed)
    kind = chance.choices(["whole", "streamed", "cancelled", "broken"], [3, 3, 3, 1])[0]
    data = file_bytes(random_image(chance.randint(200, 300), chance.randint(200, 300), seed))
    data = (data[: len(data) // 2] if kind == "broken" else data) + bytes(PADDING)
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    if chance.random() < 0.3:
        url = web.add(data, f"/{seed}")
    body = {
        "messages": [said(image_part(url), "hello")],
        "max_tokens": chance.randint(1, 8),
        "n": chance.choice([1, 1, 2]),
    }
    if kind == "whole":
        assert all(choice["finish_reason"] for choice in server.chat(**body)["choices"])
    elif kind == "streamed":
        assert server.stream(CHAT, **body)[-1]["choices"][0]["finish_reason"]
    elif kind == "broken":
        assert "image 0 of message 0" in error_of(server.post(CHAT, **body))
    else:
        body |= {"stream": True, "max_tokens": 400, "ignore_eos": True}
        with server.send_raw(CHAT, **body) as connection:
            for _ in range(chance.randrange(3)):  # at once, in the queue, or after a token
                assert not connection.recv(200).startswith((b"HTTP/1.1 4", b"HTTP/1.1 5"))
    return kind


@pytest.mark.slow
def test_two_thousand_images_leave_nothing_behind(tmp_path, small):
    """V2."""
    flags = *small, "--allow-private-media-urls", "--encoder-cache-bytes", "4MiB"
    kinds, megabytes = Counter(), []
    with (
        serving(write_tiny_qwen_vl(tmp_path), *flags, rigged=False, OMP_NUM_THREADS="1") as server,
        serving_images() as web,
        ThreadPoolExecutor(16) as clients,
    ):
        processes = [psutil.Process(server.process.pid), server.engine]
        for start in range(0, ROUNDS * ROUND, ROUND):
            seeds = range(start, start + ROUND)
            kinds.update(clients.map(lambda seed: send(server, web, seed), seeds))
            wait_until(server.is_idle)
            web.routes.clear()
            megabytes.append([round(each.memory_info().rss / 2**20) for each in processes])
        print(f"{dict(kinds)}; MiB of server, engine: {megabytes}")
        assert server.metric("request_success_total", finished_reason="abort")
        assert "error" not in server.log and "warning" not in server.log
    # Keeping the pixels or the file of even one kind of request would add 14 MiB or more.
    for column in zip(*megabytes, strict=True):
        assert min(column[-2:]) - max(column[: ROUNDS // 2]) < 12
