"""From a prompt or a chat with images to its ids, with no engine."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.chats import image_part, said
from tests.support.image_server import serving_images
from tests.support.seeing import recipe_of
from tests.support.tiny_models import SMOLVLM
from tests.support.tiny_tokenizers import BOS, write_byte_level
from tests.support.vision import (
    QWEN_IMAGE,
    QWEN_VIDEO,
    data_url,
    file_bytes,
    random_image,
    write_tiny_qwen_vl,
)
from tokenmill import SamplingParams
from tokenmill.checkpoint.hub import locate
from tokenmill.config.settings import Settings
from tokenmill.engine.prompts import Preparer
from tokenmill.engine.visuals import frames
from tokenmill.engine.visuals.attachments import frames_of
from tokenmill.engine.visuals.sketch import Sketcher
from tokenmill.errors import RequestError
from tokenmill.text.tokenizer import Tokenizer

PAD = "<|image_pad|>"
WIDE, TALL = random_image(84, 56, 1), random_image(28, 112, 2)  # 6 tokens and 4
TOOLS = [{"type": "function", "function": {"name": "look", "description": f"Gives {PAD}."}}]


class Front:
    def __init__(self, folder, max_model_len=900, **settings):
        self.tokenizer = Tokenizer(folder, trust_remote_code=False)
        sketcher = Sketcher(recipe_of(folder, **settings), self.tokenizer, Settings(**settings))
        self.preparer = Preparer(
            self.tokenizer,
            None,
            vocab_size=self.tokenizer.size,
            max_model_len=max_model_len,
            sampling_defaults={},
            sketcher=sketcher,
        )

    def prompt(self, text, params=None, options=None, **data):
        key = "prompt" if isinstance(text, str) else "prompt_token_ids"
        prompt = {key: text, "multi_modal_data": data, "mm_processor_kwargs": options}
        return self.preparer.prepare([prompt], [params])[0]

    def chat(self, *messages, **options):
        return self.preparer.prepare_chats([messages], [None], **options)[0]

    def shown(self, request):
        """The prompt, with each picture's number of tokens in its place."""
        pieces = self.tokenizer.hf.convert_ids_to_tokens(request.prompt_token_ids)
        for start, layout in request.sketch.assemble().placed:
            for span in layout.spans:
                pieces[start + span.start : start + span.stop] = [""] * len(span)
                pieces[start + span.start] = f"[{len(span)}]"
        text = "".join(pieces).replace("Ġ", " ").replace("Ċ", "\n")
        return text.replace("<|vision_start|>", "(").replace("<|vision_end|>", ")")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_tiny_qwen_vl(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def front(qwen):
    limits = {"limit_mm_per_prompt": {"image": 3, "video": 2}, "max_video_frames": 6}
    return Front(qwen, allow_private_media_urls=True, **limits)


@pytest.fixture(scope="module")
def web():
    with serving_images() as server:
        yield server


def test_smolvlm_gets_its_processors_ids():
    """T3: its template writes the only BOS."""
    folder = locate(SMOLVLM, revision=None, weights=False)
    front = Front(folder, 8192)
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.TokenizersBackend.from_pretrained(folder),
        image_seq_len=64,
        chat_template=json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )
    first, second = ({"type": "image", "image": each} for each in (WIDE, TALL))
    chats = [
        [said(first, "What is it?")],
        [said("Compare", first, second, "with", " care.\n")],
        [said("Be brief.", role="system"), said(first), said("A", role="assistant"), said(second)],
        [said("No", " image")],
    ]
    for chat in chats:
        for options in ({"size": {"longest_edge": 1024}}, {"do_image_splitting": False}):
            options = {"size": {"longest_edge": 512}} | options
            text = processor.apply_chat_template(chat, add_generation_prompt=True)
            images = [p["image"] for each in chat for p in each["content"] if "image" in p]
            [expected] = processor(text=text, images=images or None, **options).input_ids
            request = front.chat(*chat, mm_processor_kwargs=options)
            assert (request.prompt, request.prompt_token_ids) == (text, expected)
            assert expected.count(processor.tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("files", range(1, 4))
def test_the_processors_template_wins_as_in_transformers(tmp_path, files):
    write_byte_level(tmp_path, chat_template="the tokenizer's")
    names = ["chat_template.jinja", "chat_template.json", "processor_config.json"][:files]
    for name in names:
        content = name if name.endswith("jinja") else json.dumps({"chat_template": name})
        (tmp_path / name).write_text(content)
    text, _ = Tokenizer(tmp_path, trust_remote_code=False).encode_chat([said("Hi")])
    theirs, _ = transformers.ProcessorMixin.get_processor_dict(tmp_path)
    assert text == theirs["chat_template"] == names[-1]


def test_every_spelling_of_an_image_gives_the_same_pixels(front, web, tmp_path):
    WIDE.save(path := tmp_path / "wide.png")
    url, array = data_url(WIDE), np.asarray(WIDE)
    parts = [
        image_part(url, detail="high"),
        image_part(web.add(file_bytes(WIDE))),
        {"type": "image_url", "image_url": url},
        {"image_url": url},
        {"type": "image_pil", "image_pil": WIDE},
        {"type": "image", "image": array},
        {"type": "image", "image": None, "url": url},
        {"type": "image", "path": path},
    ]
    requests = [front.chat(said(part)) for part in parts]
    given = (WIDE, [file_bytes(WIDE)], array[None], torch.tensor(array).permute(2, 0, 1))
    requests += [front.prompt(f"user: {QWEN_IMAGE}\nassistant:", image=each) for each in given]
    for request in requests:
        assert front.shown(request) == "<s>user: ([6])\nassistant:"
        [frame] = frames_of(request.sketch.attachments)
        assert np.array_equal(frame.decode(), array)


def test_every_spelling_of_a_video(front):
    stack = np.stack([WIDE] * 3)
    encoded = base64.b64encode(file_bytes(WIDE, "JPEG")).decode()
    url = "data:video/jpeg;base64," + ",".join([encoded] * 3)
    for video in ([WIDE] * 3, stack, [stack], [[WIDE] * 3], url, [url], (stack, {"fps": 1})):
        assert front.shown(front.prompt(f"{QWEN_VIDEO}?", video=video)) == "<s>([6][6])?"
    two = front.prompt("?", video=[([TALL], {"fps": 4}), stack], image=WIDE)
    assert front.shown(two) == "<s>([6])([4])([6][6])?"
    assert [each.fps for each in two.sketch.attachments] == [None, 4, None]
    parts = {"type": "video", "video": [TALL], "sample_fps": 1}, {"video_url": {"url": url}}
    chat = front.chat(said(parts[0], WIDE, parts[1]))
    assert front.shown(chat) == "<s>user: ([4])([6])([6][6])\nassistant:"
    assert [each.fps for each in chat.sketch.attachments] == [1, None, None]


def test_a_prompt_without_placeholders_gets_them_after_its_one_bos(front):
    """T3."""
    for text in ("hi", "<s>hi", front.tokenizer.encode("hi")):
        assert front.shown(front.prompt(text, image=[WIDE, TALL])) == "<s>([6])([4])hi"
    assert front.shown(front.prompt("", image=WIDE)) == "<s>([6])"
    assert front.prompt([5], image=WIDE).prompt_token_ids[0] != BOS
    assert front.prompt(PAD, image=[], video=None).sketch is None


def test_only_the_templates_own_placeholders_take_images(front):
    """V5."""
    call = {"function": {"name": "look", "arguments": {"at": PAD}}}
    request = front.chat(
        said(PAD, "<|image", "_pad|>", WIDE, QWEN_VIDEO),
        said(QWEN_IMAGE, role="assistant", tool_calls=[call]),
        said("Seen: ", TALL, role="tool"),
        said(PAD),
        tools=TOOLS,
    )
    instructions, conversation = front.shown(request).split("\nuser: ", 1)
    assert f"Gives {PAD}." in instructions
    assert conversation == (
        f"{PAD}{PAD}([6])(<|video_pad|>)\nassistant: ({PAD})\n"
        f'<tool_call>\n{{"name": "look", "arguments": {{"at": "{PAD}"}}}}\n</tool_call>\n'
        f"user: <tool_response>\nSeen: ([4])\n</tool_response>\n{PAD}\nassistant:"
    )
    assert request.prompt.count(PAD) == 8 and "[" not in request.prompt


def test_images_in_a_system_message_and_in_one_that_is_continued(front):
    request = front.chat(
        said(TALL, role="system"),
        said(WIDE, "It is", role="assistant"),
        tools=TOOLS,
        add_generation_prompt=False,
        continue_final_message=True,
    )
    shown = front.shown(request)
    assert shown.startswith("<s>system: ([4])\n\nYou can") and shown.endswith(": ([6])It is")


def each_part(body):
    return "{% for m in messages %}{% for p in m.content %}" + body + "{% endfor %}{% endfor %}"


def test_a_template_may_write_the_placeholder_by_its_name(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "model")
    template = each_part("{{ p.text or image_token }}")
    config = {"image_token": PAD, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    front = Front(folder)
    assert front.shown(front.chat(said(PAD, WIDE))) == f"{PAD}[6]"


@pytest.mark.parametrize(
    "template, reason",
    [
        ("{{ messages[0].content }}", "reads only text, so it would drop the images"),
        (each_part("{{ p.text }}"), "0 times for 2 images"),
        (
            each_part("{{ p.text or ('<|image_pad|>' if m.role == 'user') }}"),
            "1 times for 2 images",
        ),
        (each_part("{{ p.text }}" + PAD), "3 times for 2 images"),
    ],
)
def test_a_template_that_drops_an_image_is_an_error(front, template, reason):
    with pytest.raises(RequestError, match=reason):
        front.chat(said(PAD, WIDE), said(TALL, role="assistant"), chat_template=template)


def test_what_is_ruled_out_is_refused_before_anything_is_fetched(qwen, front, web):
    url = web.add(file_bytes(WIDE))
    part, video = image_part(url), {"type": "video", "video": [url] * 7}
    no_videos = Front(qwen, limit_mm_per_prompt={"video": 0})
    blind = Front(qwen, limit_mm_per_prompt={"image": 0, "video": 0})
    text_only = Front(qwen)
    text_only.preparer.sketcher = Sketcher(None, text_only.tokenizer, Settings())
    good = {"prompt": "a", "multi_modal_data": {"image": url}}
    refusals = {
        "image 1 of message 1: .*most 3 images": lambda: front.chat(*[said(part, part)] * 2),
        "video 0 of message 0: it has 7 frames.*max_video_frames": lambda: front.chat(said(video)),
        "no videos .limit_mm_per_prompt": lambda: no_videos.chat(said(part, video)),
        "no images .limit_mm_per_prompt": lambda: blind.prompt("a", image=url),
        "image 0 of message 0: this model takes only text": lambda: text_only.chat(said(part)),
        "mm_processor_kwargs.*only text": lambda: text_only.prompt("a", options={"fps": 1}),
        "2 placeholders .<.image_pad.>. for 1 image": lambda: front.prompt(PAD * 2, image=url),
        "0 placeholders .* for 1 video": lambda: front.prompt(PAD, image=url, video=[url]),
        "has 1004 tokens": lambda: front.prompt("a" * 1000, image=url),
        "index 1: the prompt is empty": lambda: front.preparer.prepare([good, ""], [None] * 2),
        "did you mean 'image'": lambda: front.prompt("a", images=url),
        "did you mean 'max_pixels'": lambda: front.prompt("a", options={"max_pixel": 1}, image=url),
        "was started for": lambda: front.chat(said(part | {"max_pixels": 2**24})),
        "detail must be": lambda: front.chat(said(image_part(url, detail="fine"))),
        "it has no source": lambda: front.chat(said(part, {"type": "image"})),
        "video files are not decoded": lambda: front.prompt("a", video=url),
        "it has 0 frames": lambda: front.prompt("a", video=[[]]),
        "takes only 'fps'": lambda: front.prompt("a", video=([url], {"frames_indices": [0]})),
        "fps must be": lambda: front.prompt("a", video=([url], {"fps": 0})),
        "field 'images', but images go in": lambda: front.chat(said("a") | {"images": ["AAAA"]}),
        "resized_height": lambda: front.chat(said(part | {"resized_height": 56})),
        "'input_audio'.*only text and": lambda: front.chat(said(part, {"type": "input_audio"})),
    }
    fetched = len(web.requests)
    for reason, attempt in refusals.items():
        with pytest.raises(RequestError, match=reason):
            attempt()
    assert len(web.requests) == fetched


def test_a_fault_names_its_prompt_image_and_frame(front, web):
    prompts = [
        {"prompt": "a", "multi_modal_data": {"image": [WIDE, each]}} for each in (TALL, b"x")
    ]
    with pytest.raises(RequestError, match=r"^prompt at index 1: image 1 \(bytes\): "):
        front.preparer.prepare(prompts, [None] * 2)
    with pytest.raises(RequestError, match=r"^frame 1 of video 0 \(.*/gone\): .*404"):
        front.prompt("a", video=[WIDE, f"{web.origin}/gone?key=secret"])
    with pytest.raises(RequestError, match=r"^frame 2 of video 0 .*28x112.*first frame has 84x56"):
        front.prompt("a", video=[WIDE, WIDE, TALL])
    with pytest.raises(RequestError, match=r"^image 0 \(nowhere.png\): "):
        front.prompt("a", image=Path("nowhere.png"))


def test_images_beyond_the_context_are_refused_from_their_headers(qwen):
    front, header = Front(qwen, 68), file_bytes(random_image(224, 224))[:200]
    assert front.prompt("", image=header).max_tokens == 1
    with pytest.raises(RequestError, match=r'4 tokens of text and 64 of .*68.*"low".*max_pixels'):
        front.prompt("a", image=header)
    smaller = front.prompt("a", options={"max_pixels": 56 * 56}, image=header)
    assert front.shown(smaller) == "<s>([4])a"


def test_low_detail_shrinks_that_image_alone(qwen):
    front = Front(qwen, 2000, mm_processor_kwargs={"max_pixels": 700 * 700})
    url = data_url(random_image(700, 700), "JPEG")
    request = front.chat(said(image_part(url, detail="low"), image_part(url)))
    assert front.shown(request) == "<s>user: ([324])([625])\nassistant:"


def test_truncation_takes_only_the_text_before_the_first_image(front):
    def keeping(count):
        params = SamplingParams(truncate_prompt_tokens=count)
        return front.shown(
            front.prompt(f"abc{QWEN_IMAGE}d{QWEN_IMAGE}e", params, image=[WIDE, TALL])
        )

    assert keeping(99) == keeping(20) == "<s>abc([6])d([4])e"
    assert (keeping(17), keeping(16)) == ("c([6])d([4])e", "([6])d([4])e")
    for count in (15, 12, 8, 1):
        with pytest.raises(RequestError, match="all or part of image 0, which is 16 tokens from"):
            keeping(count)


def test_a_batch_keeps_only_so_many_files_and_fetches_the_rest_again(front, web, monkeypatch):
    data = file_bytes(WIDE)
    monkeypatch.setattr(frames, "KEPT_BYTES", len(data))
    request = front.prompt("a", image=[web.add(data, "/changing")] * 3)
    opened = frames_of(request.sketch.attachments)
    fetched = len(web.requests)
    assert all(np.array_equal(frame.decode(), WIDE) for frame in opened)
    assert len(web.requests) == fetched + 2
    web.add(file_bytes(TALL), "/changing")
    with pytest.raises(RequestError, match="changed its size"):
        [frame.decode() for frame in opened]
