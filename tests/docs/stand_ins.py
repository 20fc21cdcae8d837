"""The models and files that the pages leave to their reader."""

import re
import shutil
from pathlib import Path

import matplotlib

from tests.evals.copies import GPQA, GPQA_HEADER, write_csv, write_jsonl
from tests.support.drafts import write_head
from tests.support.tiny_llm import VOCAB_SIZE, write_tiny_chat_model
from tests.support.tiny_models import GRANITE, SMOLLM, SMOLVLM
from tests.support.vision import write_tiny_qwen_vl

PORTRAIT = Path(matplotlib.get_data_path()) / "sample_data" / "grace_hopper.jpg"
SMALL_MODELS = {SMOLLM, SMOLVLM, GRANITE, "openai-community/gpt2"}
IN_PLACE_OF = {"Qwen/Qwen3-8B": SMOLLM, "Qwen/Qwen2.5-VL-7B-Instruct": SMOLVLM}
DEFAULT_URL = "http://127.0.0.1:8000"


def with_small_models(text):
    for large, small in IN_PLACE_OF.items():
        text = re.sub(rf"{re.escape(large)}(?![\w-])", small, text)
    return text


def hub_names(text):
    """Unlike the pages' paths, each has a capital or a digit, and no file's ending."""
    names = re.findall(r"""(?<![^\s"'=])[\w-]+/[\w.-]+(?![^\s"',])""", text)
    return {name for name in names if re.search(r"[A-Z0-9]", name) and not _is_file_name(name)}


def _is_file_name(name):
    return re.search(r"\.[a-z]+$", name)


def write_settings_files(folder):
    (folder / "settings.yaml").write_text("max_model_len: 1024\n")
    (folder / "plan.yaml").write_text("num_slots: 40\n")
    return folder


def write_inputs(folder):
    (folder / "settings.yaml").write_text("max_model_len: 1024\n")
    for name in ("cat.jpg", "photo.jpg", "before.png", "after.png", "chart.png"):
        shutil.copy(PORTRAIT, folder / name)  # the format is told from the bytes
    for name in ("letter.txt", "opticks.txt", "prose.txt"):
        (folder / name).write_text("Dear Ann, the roof is mended, and we come home on Friday.\n")
    for name in ("prompts.txt", "questions.txt"):
        (folder / name).write_text("Question: Is this blue, yes or no? Answer:\n")
    write_jsonl(folder / "prompts.jsonl", [{"prompt": "The capital of France is", "max_tokens": 4}])
    write_jsonl(folder / "requests.jsonl", [{"task_id": 0, "prompt": "Hi", "output_tokens": 4}])
    write_jsonl(
        folder / "chats.jsonl",
        [
            {
                "messages": [
                    {"role": "user", "content": f"{n}?"},
                    {"role": "assistant", "content": "a"},
                ]
            }
            for n in range(20)
        ],
    )
    write_csv(folder / "gpqa_diamond.csv", [GPQA_HEADER, *GPQA[:2]])
    return folder


def write_random_model(folder, *, sees):
    """With the head that the pages call HEAD beside it."""
    write_head(folder.parent / "HEAD", VOCAB_SIZE)
    if sees:
        return write_tiny_qwen_vl(folder, text={"max_position_embeddings": 2048})
    return write_tiny_chat_model(folder, max_position_embeddings=2048)
