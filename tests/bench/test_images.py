"""Workloads with images, in process and over HTTP."""

import base64
import io
import json
import re
import shutil
import time

import numpy as np
import pytest
from PIL import Image

from tests.bench.serve.mock_server import DONE, delta, refuse, running_mock, stream, usage
from tests.support.vision import file_bytes, random_image, write_tiny_idefics3, write_tiny_qwen_vl
from tokenmill import LLM, RequestError
from tokenmill.bench import benchmark
from tokenmill.bench.dataset import read_dataset
from tokenmill.bench.driver import bench_sampling, draw_requests, run_requests
from tokenmill.bench.floor import Ceilings
from tokenmill.bench.photos import random_photos
from tokenmill.bench.workload import RandomImages, RandomWorkload, Request
from tokenmill.errors import FileError
from tokenmill.media.assembly import Assembly

SMALL = "--input-len 7 --output-len 2 --num-requests 3"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_tiny_qwen_vl(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def frontend(qwen):
    with LLM(qwen, device="cpu") as llm:
        yield llm._frontend


@pytest.fixture
def bench(run_bench, monkeypatch):
    ceilings = Ceilings(1e12, {"float32": 1e12, "bfloat16": 1e12})
    monkeypatch.setattr(benchmark, "measure_ceilings", lambda *_: ceilings)
    return lambda arguments: run_bench(*arguments.split(maxsplit=1))


def write_dataset(folder, *media_paths):
    folder.mkdir(exist_ok=True)
    lines = ({"prompt": "Hi", "media_paths": each, "output_tokens": 2} for each in media_paths)
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder / "data.jsonl"


def lengths_in(figures):
    return [figures["request_info"][f"avg_{part}_length"] for part in ("input", "text", "image")]


def test_photos_are_seeded_weigh_what_real_ones_do_and_share_no_tile():
    photos = random_photos(3 * [(1280, 720)], seed=1)

    assert all(150_000 < len(photo) < 250_000 for photo in photos)
    images = [Image.open(io.BytesIO(photo)) for photo in photos]
    assert {(image.format, image.size) for image in images} == {("JPEG", (1280, 720))}
    tiles = np.stack(images).reshape(3, 9, 80, 16, 80, 3).swapaxes(2, 3).reshape(3 * 144, -1)
    assert len(set(map(bytes, tiles))) == 3 * 144
    small = 2 * [(30, 20)]
    assert random_photos(small, seed=1) == random_photos(small, seed=1) != random_photos(small, 2)


@pytest.mark.parametrize(
    "flags, image_tokens",
    [("--images-per-request 2", 2 * (6 + 2)), ("--images-per-request 4 --modality video", 12 + 2)],
)
def test_a_config_is_enough_and_images_come_on_top_of_the_text(
    bench, qwen, tmp_path, flags, image_tokens
):
    shutil.copytree(qwen, "shape", ignore=shutil.ignore_patterns("tok*", "*.safetensors"))
    flags += " --image-size 84x56 --load-format dummy --device cpu"

    code, shown, report = bench(f"throughput shape {SMALL} {flags}")

    assert code == 0, shown
    assert lengths_in(report) == [7 + image_tokens, 7, image_tokens]
    assert re.search(f"of which images: +{image_tokens}", shown)
    assert re.search("The floor leaves out: +the vision tower", shown)


def test_a_model_that_names_its_tiles_gets_its_tokenizer(bench, tmp_path):
    (tmp_path / "model").mkdir()
    write_tiny_idefics3(tmp_path / "model")

    code, shown, report = bench(f"latency model {SMALL} --image-size 64x64 --device cpu")

    assert code == 0, shown
    _, text, image = lengths_in(report)
    assert text == 7 and image > 5 * 4


def test_random_ids_are_never_an_images_marks(frontend, qwen):
    config = json.loads((qwen / "config.json").read_text())
    marks = {
        config[f"{each}_token_id"] for each in ("image", "video", "vision_start", "vision_end")
    }

    requests = draw_requests(frontend, RandomWorkload(1000, 1, count=10, seed=0))

    drawn = {token for request in requests for token in request.prompt}
    assert drawn == set(range(frontend.tokenizer.size)) - marks


def test_each_image_is_decoded_once_while_its_requests_clock_runs(frontend, monkeypatch):
    """B1"""
    made, pictures = [], Assembly.pictures

    def recorded(*arguments):
        started, [picture] = time.monotonic(), pictures(*arguments)
        made.append((started, picture.key))
        return [picture]

    monkeypatch.setattr(Assembly, "pictures", recorded)
    requests = draw_requests(frontend, RandomWorkload(5, 2, 3, 0, RandomImages((56, 56))))

    run = run_requests(frontend, requests, bench_sampling(), concurrency=1, warmup=2)

    assert len({key for _, key in made}) == len(made) == 2 + 3
    for (started, _), timed in zip(made[2:], run.measurements, strict=True):
        assert timed.submitted < started < timed.first_token


def test_a_datasets_images_go_through_the_template_and_are_counted_apart(frontend, tmp_path):
    path = write_dataset(tmp_path / "set", ["a.png", "b.png"], ["b.png"], [])
    random_image(84, 56).save(tmp_path / "set/a.png")
    random_image(28, 28).save(tmp_path / "set/b.png")

    run = run_requests(frontend, read_dataset(path), bench_sampling(), concurrency=None, warmup=1)

    both, one, plain = run.measurements
    assert (both.image_len, one.image_len, plain.image_len) == (8 + 3, 3, 0)
    templated = frontend.tokenizer.hf.encode("user: Hi\nassistant:", add_special_tokens=False)
    assert one.input_len == 1 + len(templated) + 3


def test_an_image_that_is_cut_short_is_named_by_its_line(frontend):
    broken = Request([1], 1, "line 9", images=[file_bytes(random_image(56, 56))[:200]])
    with pytest.raises(RequestError, match=r"line 9: image 0.*damaged"):
        run_requests(frontend, [broken], bench_sampling(), concurrency=None, warmup=0)


def test_a_video_is_a_folder_of_frames_in_the_order_of_their_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip").mkdir()
    for name in ("10.jpg", "9.jpg", ".hidden", "Thumbs.db"):
        (tmp_path / "clip" / name).touch()
    path = write_dataset(tmp_path / "set", ["clip", "clip/10.jpg", "clip/9.jpg"])

    [request] = read_dataset(path, videos=True)

    names = [[frame.name for frame in video] for video in request.videos]
    assert names == [["9.jpg", "10.jpg"], ["10.jpg", "9.jpg"]]


@pytest.mark.parametrize(
    "media_paths, cause",
    [
        (["absent.png"], "found no 'absent.png'"),
        (["a" * 5000], "found no"),
        (["."], "needs --modality video"),
        ("a.png", "a list of paths"),
        (["clip.mp4"], "folder of its frames"),
    ],
)
def test_bad_media_paths_are_named(tmp_path, media_paths, cause):
    with pytest.raises(FileError, match=f"line 1: media_paths: .*{cause}"):
        read_dataset(write_dataset(tmp_path, media_paths))


def test_an_image_in_another_field_is_not_left_out(tmp_path):
    (tmp_path / "set").write_text('{"prompt": "a", "output_tokens": 1, "image": "a.png"}')
    with pytest.raises(FileError, match="line 1: image is not read"):
        read_dataset(tmp_path / "set")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("latency no-model --image-size 720p", "as in 1280x720"),
        ("latency no-model --image-size 0x5", "from 1 to"),
        ("latency no-model --dataset data.jsonl --image-size 9x9", "leave out --image-size"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(bench, arguments, message):
    code, shown, _ = bench(arguments)
    assert code == 1 and message in shown


@pytest.fixture
def mock():
    async def count_tokens(request, body):
        chunks = body["max_tokens"] * [delta(content="a")]
        counts = usage(10 + 100 * len(urls_in(body)), body["max_tokens"])
        return await stream(request, *chunks, counts, DONE)

    with running_mock() as server:
        server.reply = count_tokens
        yield server


def urls_in(body):
    content = body["messages"][0]["content"]
    return [] if isinstance(content, str) else [part[part["type"]]["url"] for part in content[:-1]]


def test_a_server_gets_data_urls_in_a_chat_and_none_twice(bench, mock):
    flags = "--image-size 40x30 --images-per-request 2 --concurrency 1,2"

    code, shown, report = bench(f"serve --base-url {mock.url} {SMALL} {flags}")

    assert code == 0, shown
    urls = [url for body in mock.loads for url in urls_in(body)]
    assert len(set(urls)) == len(urls) == 2 * (2 + 3 + 3)
    photo = base64.b64decode(urls[-1].removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(photo)).size == (40, 30)
    assert [lengths_in(run) for run in report["runs"]] == 2 * [[210, 10, 200]]


def test_a_datasets_files_reach_a_server_unchanged_and_not_in_the_warm_up(bench, mock, tmp_path):
    random_image(20, 20).save("a.png")
    write_dataset(tmp_path, ["a.png"])

    code, shown, _ = bench(f"serve --base-url {mock.url} --dataset data.jsonl")

    assert code == 0, shown
    [warm], [timed] = map(urls_in, mock.loads)
    encoded = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    assert warm != timed == f"data:image/png;base64,{encoded}"


def test_a_server_or_a_route_that_takes_no_images_ends_the_command(bench, mock):
    answer = mock.reply

    async def only_text(request, body):
        return refuse(400, "takes only text") if urls_in(body) else await answer(request, body)

    mock.reply = only_text
    command = f"serve --base-url {mock.url} {SMALL} --image-size 9x9"
    assert "refuses the images: HTTP 400: takes only text" in bench(command)[1]
    assert "only go to the chat endpoint" in bench(f"{command} --endpoint completions")[1]
    assert not mock.loads
