"""What `tokenmill train-draft` writes and reports, and how it stops and resumes."""

import errno
import json
import random
import shutil
import signal
from pathlib import Path
from statistics import fmean

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.support.checkpoints import change_tensors, tensors_of
from tests.support.draft_head import NaiveHead, streams_and_logits
from tests.support.engines import load_reference
from tests.support.latent import write_tiny_deepseek
from tests.support.tiny_llm import VOCAB_SIZE, write_tiny_chat_model
from tests.support.tiny_tokenizers import EOS, WORDS, write_sentencepiece
from tests.support.vision import write_tiny_idefics3, write_tiny_llama4, write_tiny_qwen_vl
from tokenmill.cli.main import main
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.tools.train_draft import answers, loop, schedule, teacher, trainer
from tokenmill.tools.train_draft.trainer import Trainer

FLAGS = ("--device", "cpu", "--dtype", "float32", "--max-length", "64", "--unroll-steps", "3")
QUICK = (*FLAGS, "--max-tokens", "6", "--epochs", "2")
CHECKPOINT = Path("head.checkpoint")
ROPE = {"rope_type": "default", "rope_theta": 300.0}


def write_prompts(path, count, **fields):
    generator = random.Random(0)
    prompts = (" ".join(generator.choices(WORDS, k=5)) for _ in range(count))
    Path(path).write_text("".join(json.dumps({"prompt": each} | fields) + "\n" for each in prompts))
    return path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def written(folder):
    return {path.name: content for path, content in contents(folder).items()}


def report_of(folder):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With weak attention, so that a head can learn it in seconds."""
    folder = tmp_path_factory.mktemp("model")
    write_tiny_chat_model(folder, num_hidden_layers=3, rope_parameters=ROPE)
    tensors = tensors_of(folder)
    change_tensors(folder, {name: tensors[name] / 40 for name in tensors if "o_proj" in name})
    return folder


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = write_prompts(folder / "data.jsonl", 60)
    flags = "--max-tokens", 20, "--epochs", 12, "--draft-vocab-size", 150
    with pytest.raises(SystemExit, match="0"):
        main(
            list(map(str, ["train-draft", model, folder / "head", "--data", data, *FLAGS, *flags]))
        )
    return folder / "head"


@pytest.fixture
def train(tokenmill, model, monkeypatch):
    """A run of three batches of answers, and then two epochs of four steps."""
    monkeypatch.setitem(answers.PROMPTS_AT_ONCE, "cpu", 3)
    monkeypatch.setattr(schedule, "FEWEST_STEP_TOKENS", 10)
    write_prompts("data.jsonl", 9)

    def run(*flags, out="head", model=model, data="data.jsonl"):
        return tokenmill("train-draft", model, out, "--data", data, *QUICK, *flags)

    return run


def before_call(patch, owner, name, number, action=lambda: None):
    """Returns the calls' arguments."""
    original, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == number:
            action()
        return original(*arguments, **options)

    patch.setattr(owner, name, counted)
    return calls


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def stopped(train, monkeypatch):
    with monkeypatch.context() as patch:
        before_call(patch, Trainer, "update", 3, press_ctrl_c)
        assert train().code == 130


def test_the_head_has_specforges_layout(trained):
    tensors = load_file(trained / "model.safetensors")
    layer = {
        **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (64,)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (32, 128)),
        **dict.fromkeys(("self_attn.q_proj", "mlp.down_proj"), (64, 128)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (128, 64)),
        "self_attn.o_proj": (64, 64),
    }
    assert {name: tuple(tensor.shape) for name, tensor in tensors.items()} == {
        **{f"midlayer.{name}.weight": shape for name, shape in layer.items()},
        "fc.weight": (64, 192),
        "norm.weight": (64,),
        "lm_head.weight": (150, 64),
        "d2t": (150,),
        "t2d": (VOCAB_SIZE,),
    }
    assert (tensors["d2t"].dtype, tensors["t2d"].dtype) == (torch.int64, torch.bool)
    assert (tensors["d2t"] + torch.arange(150)).equal(tensors["t2d"].nonzero()[:, 0])
    config = AutoConfig.from_pretrained(trained)
    assert config.architectures == ["LlamaForCausalLMEagle3"] and config.rope_parameters == ROPE
    assert (config.num_hidden_layers, config.draft_vocab_size) == (1, 150)
    assert [path.name for path in trained.parent.glob("head*")] == ["head"]


def speculate(reference, folder, prompt, max_tokens):
    """Drafts, verifies and accepts -> the tokens made, and the steps after the first."""
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    taps = config["eagle_config"]["eagle_aux_hidden_state_layer_ids"]
    sizes = {"head_size": config["head_dim"], "rope_theta": config["rope_theta"]}
    embeddings = reference.get_input_embeddings().weight
    head = NaiveHead(tensors, embeddings, eps=config["rms_norm_eps"], **sizes)
    known = Tokenizer(reference.name_or_path, trust_remote_code=False).size
    ids, drafts, steps = list(prompt), [], 0
    while True:
        streams, logits = streams_and_logits(reference, ids + drafts, taps)
        for draft in [*drafts, None]:
            ids.append(logits[len(ids) - 1, :known].argmax().item())
            if ids[-1] == EOS or len(ids) == len(prompt) + max_tokens:
                return {"output_tokens": len(ids) - len(prompt), "decode_steps": steps}
            if ids[-1] != draft:
                break
        features, entries = head.read(streams, ids)
        g, cache, drafts, steps = features[-1], entries[:-1], [], steps + 1
        for _ in range(3):
            g, drafted = head.step(g, [*ids, *drafts][-1], cache)
            drafts.append((drafted.argmax() + tensors["d2t"][drafted.argmax()]).item())


def test_the_head_learns_and_its_acceptance_is_that_of_speculative_decoding(trained, model):
    reference, report = load_reference(model), report_of(trained)
    lines = map(json.loads, (trained / "held_out.jsonl").read_text().splitlines())
    want = [
        speculate(reference, trained, line["prompt_token_ids"], line["max_tokens"])
        for line in lines
    ]
    assert report["held_out"] == want and len(want) == 6
    mean = fmean((each["output_tokens"] - 1) / each["decode_steps"] for each in want)
    assert report["acceptance_length"] == pytest.approx(mean) and mean > 1.5


def test_generate_takes_the_held_out_prompts(trained, model, tokenmill):
    outcome = tokenmill("generate", model, "--input", trained / "held_out.jsonl", *FLAGS[:4])
    lengths = [len(record["outputs"][0]["token_ids"]) for record in outcome.records]
    assert lengths == [each["output_tokens"] for each in report_of(trained)["held_out"]]


def test_given_answers_are_learned_unless_regenerated(train):
    write_prompts("data.jsonl", 9, completion="the cat sat")
    outcome = train(out="given")
    assert f"Acceptance length  {report_of('given')['acceptance_length']:.3f}" in outcome.out
    assert train("--regenerate").code == 0
    assert (report_of("given")["tokens"], report_of("head")["tokens"]) == (8 * 3, 8 * 5)


def test_a_run_that_is_stopped_again_and_again_gives_the_same_head(train, monkeypatch):
    assert train(out="whole").code == 0
    monkeypatch.setattr(teacher, "MOST_KEPT_BYTES", 0)
    batches = before_call(monkeypatch, answers, "_answer", 2, press_ctrl_c)
    updates = before_call(monkeypatch, Trainer, "update", 2, press_ctrl_c)
    before_call(monkeypatch, Trainer, "_packs", 5, lambda: signal.raise_signal(signal.SIGTERM))
    before_call(monkeypatch, Trainer, "evaluate", 2, press_ctrl_c)
    for code in (130, 130, 143, 130):
        outcome = train("--resume")
        assert outcome.code == code and "With --resume" in outcome.err and not Path("head").exists()
    assert train("--resume").code == 0
    assert written("head") == written("whole") and not CHECKPOINT.exists()
    assert (len(batches), len(updates)) == (3 + 1, 8)


def test_a_failed_save_leaves_the_checkpoint_before_it(train, monkeypatch):
    def fill_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    before_call(monkeypatch, safetensors.torch, "save_file", 3, fill_disk)
    assert "head.checkpoint: No space left" in train().errors[0]
    assert "Resuming after step 2 of 8" in train("--resume").err


def test_only_the_same_run_can_be_resumed(train, stopped, model):
    before = contents(CHECKPOINT)
    other = Path(shutil.copytree(model, "other"))
    change_tensors(other, {"lm_head.weight": tensors_of(model)["lm_head.weight"] * 2})
    assert "--resume continues it" in train().errors[0]
    for flags, options, was in [
        (["--epochs", 3], {}, "--epochs 2"),
        (["--max-tokens", 7], {}, "--max-tokens 6"),
        (["--regenerate"], {}, "no --regenerate"),
        ([], {"data": write_prompts("more.jsonl", 10)}, "other data"),
        ([], {"model": other}, "another model"),
    ]:
        assert f"was started with {was};" in train("--resume", *flags, **options).errors[0]
    assert contents(CHECKPOINT) == before

    Path("moved.jsonl").write_text(Path("data.jsonl").read_text(), "utf-16", newline="\r\n")
    (CHECKPOINT / "notes.txt").write_text("mine")
    outcome = train("--resume", data="moved.jsonl", model=shutil.copytree(model, "moved"))
    assert outcome.code == 0 and "Resuming after step 3 of 8" in outcome.err
    assert written(CHECKPOINT) == {"notes.txt": b"mine"}


def test_a_damaged_or_newer_checkpoint_is_refused_and_training_can_start_afresh(train, stopped):
    run, state = CHECKPOINT / "run.json", CHECKPOINT / "state.safetensors"
    run.write_text((text := run.read_text()).replace('"version": 1', '"version": 2'))
    assert "version 2 of the checkpoint format" in train("--resume").errors[0]
    run.write_text(text)
    state.write_bytes(state.read_bytes()[:-9])
    assert "state.safetensors" in train("--resume").errors[0]
    state.unlink()
    outcome = train("--resume", "--epochs", 1)
    assert outcome.code == 0 and "Answering" not in outcome.err


def test_a_run_resumes_although_its_template_prints_the_time(train, model, monkeypatch):
    dated = Path(shutil.copytree(model, "dated"))
    template = "{{ strftime_now('%S.%f') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    (dated / "chat_template.jinja").write_text(template)
    before_call(monkeypatch, Trainer, "update", 3, press_ctrl_c)
    assert train(model=dated).code == 130
    outcome = train("--resume", model=dated)
    assert outcome.code == 0 and "Resuming after step 3" in outcome.err


def test_overwrite_starts_again_and_replaces_a_head(train, stopped):
    outcome = train("--overwrite", "--max-tokens", 4)
    assert "Resuming" not in outcome.err and report_of("head")["tokens"] == 8 * 3
    before = contents("head")
    assert "--overwrite replaces it" in train("--resume").errors[0] and contents("head") == before
    assert train("--overwrite").code == 0 and report_of("head")["tokens"] == 8 * 5


def test_bad_input_is_refused_before_the_weights_are_needed(train, model):
    shutil.copytree(model, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(model, "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    for name in ("notes/a.txt", "taken.checkpoint/a.txt", "short.txt", "table.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("the cat sat")
    before = contents(".")
    for flags, options, message in [
        ([], {"out": "notes"}, "is not empty, and is not a model"),
        ([], {"out": "bare"}, "would destroy bare"),
        ([], {"out": "taken"}, "taken.checkpoint is needed for checkpoints"),
        ([], {"data": "absent.jsonl"}, "cannot read absent.jsonl"),
        ([], {"data": "short.txt"}, "short.txt holds too little"),
        ([], {"data": "table.csv"}, "looks like a table"),
        ([], {"model": "mute"}, "has no tokenizer"),
        (["--learning-rate", "nan"], {}, "--learning-rate must be above 0"),
    ]:
        assert message in train("--overwrite", *flags, **{"model": "bare"} | options).errors[0]
    assert contents(".") == before


def test_a_run_that_diverges_writes_no_head(train):
    assert "try a lower --learning-rate" in train("--learning-rate", 1e30).errors[0]
    assert not Path("head").exists()


def run_out_of_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


def test_running_out_of_memory_saves_the_run_and_names_what_to_lower(train, monkeypatch):
    before_call(monkeypatch, Trainer, "update", 3, run_out_of_memory)
    assert "lower --unroll-steps" in train().errors[0]
    assert "Resuming after step 2 of 8" in train("--resume").err


def test_packs_shrink_until_they_fit_in_memory(train, monkeypatch):
    assert train(out="roomy").code == 0
    backpropagate, most_drafts, refused = trainer.backpropagate, 5, []

    def in_little_memory(outputs, *rest):
        if outputs.shape[1] > most_drafts:
            refused.append(outputs.shape)
            run_out_of_memory()
        return backpropagate(outputs, *rest)

    monkeypatch.setattr(trainer, "backpropagate", in_little_memory)
    assert train().code == 0 and refused
    want, got = (load_file(f"{each}/model.safetensors") for each in ("roomy", "head"))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
    most_drafts = 4  # less than one example
    assert "lower --unroll-steps" in train(out="cramped").errors[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_has_nearly_the_loss_of_float32(
    tokenmill, model, monkeypatch, device, dtype
):
    write_prompts("data.jsonl", 9, completion="the cat sat on the mat")
    find_gradients, losses = Trainer.find_gradients, []

    def noting_loss(*arguments, **options):
        losses.append(find_gradients(*arguments, **options))
        return losses[-1]

    monkeypatch.setattr(Trainer, "find_gradients", noting_loss)
    for each in ("float32", dtype):
        flags = "--device", device, "--dtype", each, "--max-tokens", 4, "--epochs", 3
        assert tokenmill("train-draft", model, each, "--data", "data.jsonl", *flags).code == 0
    assert losses[3:] == pytest.approx(losses[:3], rel=0.02) and losses[5] < losses[4] < losses[3]
    assert load_file(f"{dtype}/model.safetensors")["fc.weight"].dtype == torch.bfloat16


TARGETS = {
    "one-layer": lambda folder: write_tiny_chat_model(folder, num_hidden_layers=1),
    "granitemoe": lambda folder: write_tiny_chat_model(folder, family="granitemoe"),
    "deepseek": lambda folder: write_sentencepiece(write_tiny_deepseek(folder, vocab_size=384)),
    "idefics3": write_tiny_idefics3,
    "llama4": write_tiny_llama4,
    "qwen-vl": write_tiny_qwen_vl,
}


@pytest.mark.parametrize("family", TARGETS)
def test_any_family_gets_a_head_of_its_own_width(train, family):
    folder = TARGETS[family](Path("model"))
    assert train("--epochs", 1, model=folder).code == 0
    target, head = (AutoConfig.from_pretrained(each).get_text_config() for each in (folder, "head"))
    assert (head.hidden_size, head.vocab_size) == (target.hidden_size, target.vocab_size)


def test_a_quantized_model_gets_a_head(train, tokenmill, model):
    assert tokenmill("quantize", model, "small", "--format", "nvfp4", "--no-quality").code == 0
    assert train(model="small").code == 0
    assert "quantization_config" not in Path("head/config.json").read_text()
