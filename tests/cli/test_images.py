"""Images in `generate` and `chat`, against the same conversations in Python."""

import json
from pathlib import Path

import pytest
from PIL import Image

from tests.support.image_server import serving_images
from tests.support.vision import QWEN_IMAGE, data_url, file_bytes, random_image, write_tiny_qwen_vl
from tokenmill import LLM, SamplingParams
from tokenmill.cli.prompts import InputFormat, read_prompts

EXACT = ("--device", "cpu", "--dtype", "float32", "--temperature", 0, "--max-tokens", 6)
GREEDY = SamplingParams(temperature=0, max_tokens=6)
A, B = random_image(84, 56, seed=1), random_image(84, 56, seed=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_qwen_vl(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, device="cpu", dtype="float32") as opened:
        yield opened


@pytest.fixture
def reply(llm):
    """To turns that alternate from the user's, each a text or a tuple of images and a text."""

    def to(*turns):
        roles = ["user", "assistant"] * len(turns)
        return llm.chat(list(map(message, turns, roles)), GREEDY)[0].outputs[0].text

    return to


@pytest.fixture(autouse=True)
def files(tmp_path):
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b 2.png")
    (tmp_path / "cut.png").write_bytes(file_bytes(A)[:200])


def message(turn, role="user"):
    *images, text = turn if isinstance(turn, tuple) else [turn]
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": role, "content": [*parts, {"type": "text", "text": text}]}


def write_lines(path, *records):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def texts(records):
    return {record["index"]: record["outputs"][0]["text"] for record in records}


def test_a_file_and_a_private_url_go_in_order_into_a_chat(tokenmill, model, reply):
    with serving_images() as server:
        images = "--image", "a.png", "--image", server.add(file_bytes(B))
        code, out, err = tokenmill("generate", model, "What?", *images, *EXACT)

    assert (code, out) == (0, reply((A, B, "What?")) + "\n"), err
    assert len({reply((A, B, "What?")), reply((B, A, "What?")), reply("What?")}) == 3


def test_a_text_with_a_placeholder_is_continued_and_a_photo_is_turned_once(tokenmill, model, llm):
    """V3"""
    exif = Image.Exif()
    exif[0x0112] = 6
    A.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    text = f"See {QWEN_IMAGE} and"

    _, out, _ = tokenmill("generate", model, text, "--image", "turned.png", *EXACT)

    [want] = llm.generate({"prompt": text, "multi_modal_data": {"image": A}}, GREEDY)
    assert out == want.outputs[0].text + "\n"


@pytest.mark.parametrize("command", [("generate", "no-model", "Hi"), ("chat", "no-model")])
@pytest.mark.parametrize("name", ["absent.png", "cut.png"])
def test_a_bad_image_is_named_before_the_model_is_looked_for(tokenmill, command, name):
    outcome = tokenmill(*command, "--image", "a.png", "--image", name)
    [error] = outcome.errors
    assert outcome.code == 1 and name in error


def test_a_files_images_are_beside_it_and_a_bad_one_costs_only_its_line(tokenmill, model, reply):
    def asking(url):
        part = {"type": "image_url", "image_url": {"url": url}}
        return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]}

    slots = {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image"}]}
    with serving_images() as server:
        write_lines(
            "set/in.jsonl",
            {"prompt": "Hi", "image": "../a.png"},
            {"prompt": "Hi", "images": ["../b 2.png", data_url(A)]},
            asking("../b 2.png"),
            asking(data_url(A)),
            {"messages": [slots], "images": ["../a.png"]},
            {"prompt": "Hi", "image": "a.png"},
            {"prompt": "Hi", "image": "../cut.png"},
            {"prompt": "Hi", "image": 3},
            asking(server.add(file_bytes(A))),
        )
        outcome = tokenmill("generate", model, "--input", "set/in.jsonl", *EXACT)

    answers = texts(outcome.records)
    assert answers.pop(4) != answers[0]  # its image follows its text
    want = [(A, "Hi"), (B, A, "Hi"), (B, "Hi"), (A, "Hi")]
    assert answers == dict(enumerate(map(reply, want)))
    assert outcome.code == 1 and "base64" not in outcome.out
    causes = {6: "found no image", 7: "damaged", 8: "must be a path", 9: "allow_private_media_urls"}
    assert f"; {len(causes)} skipped" in outcome.err and not server.requests
    for line, cause in causes.items():
        assert any(f"line {line}: " in error and cause in error for error in outcome.errors)


def test_urls_in_a_file_are_fetched_for_their_own_lines(tokenmill, model, reply):
    images = [random_image(56, 28, seed) for seed in range(20)]
    with serving_images() as server:
        urls = [server.add(file_bytes(image)) for image in images]
        write_lines("in.jsonl", *({"prompt": "Hi", "image": url} for url in urls))
        flags = "--input", "in.jsonl", "--allow-private-media-urls"
        outcome = tokenmill("generate", model, *flags, *EXACT)

    assert texts(outcome.records) == {i: reply((each, "Hi")) for i, each in enumerate(images)}


def test_results_resume_only_with_the_same_images_and_never_replace_one(tokenmill, model, reply):
    def run(image, *flags, output="out.jsonl"):
        files = "--input", "in.jsonl", "--output", output
        return tokenmill("generate", model, *files, "--image", image, *flags, *EXACT)

    write_lines("in.jsonl", {"messages": [message((data_url(B), "Hi"))]})
    assert run("a.png").code == 0
    assert texts([json.loads(Path("out.jsonl").read_text())]) == {0: reply((A, B, "Hi"))}
    assert "already holds all 1" in run("a.png", "--resume").err
    assert "does not answer this input" in run("b 2.png", "--resume").err
    assert "is one of the images" in run("a.png", "--overwrite", output="./a.png").err
    write_lines("in.jsonl", {"messages": [message((data_url(A), "Hi"))]})
    assert "does not answer this input" in run("a.png", "--resume").err


def chat(tokenmill, model, lines, *flags):
    return tokenmill("chat", model, *EXACT, *flags, stdin="\n".join(lines).encode())


def test_an_image_goes_with_the_next_message_and_stays_in_the_history(tokenmill, model, reply):
    lines = ["One", "/image 'b 2.png'", "Two", "/image a.png", "/clear", "Three"]

    code, out, _ = chat(tokenmill, model, lines, "--image", "a.png")

    first = reply((A, "One"))
    second = reply((A, "One"), first, (B, "Two"))
    assert (code, out) == (0, f"{first}\n{second}\n{reply('Three')}\n")


def test_a_refused_image_costs_no_message_and_a_refused_message_no_image(tokenmill, model, reply):
    Image.new("RGB", (300, 1)).save("thin.png")
    bad_images = ["/image absent.png", "/image cut.png", "/image thin.png", "/image"]

    outcome = chat(tokenmill, model, ["/image b 2.png", *bad_images, "x y " * 2000, "Hi"])

    assert (outcome.out, len(outcome.errors)) == (reply((B, "Hi")) + "\n", 5)


def test_too_many_images_in_the_history_forget_the_oldest(tokenmill, model, reply):
    lines = ["/image a.png", "One", "/image b 2.png", "Two"]

    code, out, err = chat(tokenmill, model, lines, "--limit-mm-per-prompt", '{"image": 1}')

    assert (code, out) == (0, f"{reply((A, 'One'))}\n{reply((B, 'Two'))}\n")
    assert "forgetting the 2 oldest" in err


def test_a_model_of_text_alone_says_so(tokenmill, tiny):
    assert "takes only text" in tokenmill("generate", tiny, "Hi", "--image", "a.png", *EXACT).err


def test_a_line_is_not_answered_without_images_in_another_field(tmp_path):
    strays = ["image_path", "Image", "video", "multi_modal_data", "mm_processor_kwargs"]
    lines = [{"prompt": "a", field: "a.png"} for field in strays]
    beside = {"prompt": "a", "image": "a.png", "image_url": "where it came from"}
    write_lines(tmp_path / "in.jsonl", *lines, beside, {"prompt": "a", "image_path": ""})
    prompts, problems = read_prompts(str(tmp_path / "in.jsonl"), InputFormat.JSONL, GREEDY)
    assert [each.index for each in prompts] == [5, 6]
    assert all(field in problem for field, problem in zip(strays, problems, strict=True))
