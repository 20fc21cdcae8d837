"""Train a small Llama on a text, for measuring a real draft head where no model can be had.

    python benchmarks/small_model.py TEXT OUT [--seconds 60]

The last twentieth of the text is not learned. Its passages' openings become OUT/prompts.jsonl,
for `tokenmill train-draft --data`.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCABULARY, END = 8192, "<|end|>"
CONTEXT, PROMPT_TOKENS, HEAD_SIZE = 256, 32, 64
PEAK_RATE, WARM_UP = 1e-3, 0.05


def train_tokenizer(lines: list[str]) -> PreTrainedTokenizerFast:
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(lines, VOCABULARY, special_tokens=[END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token=END)


def train(model: LlamaForCausalLM, ids: torch.Tensor, batch: int, seconds: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    windows, started, steps = ids.unfold(0, CONTEXT, 1), time.monotonic(), 0
    while (done := (time.monotonic() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min(done / WARM_UP, 1 - done)
        chosen = windows[torch.randint(len(windows), (batch,), device=ids.device)]
        with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
            loss = model(chosen, labels=chosen, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        steps += 1
    print(f"{steps * batch * CONTEXT:,} tokens from {len(ids):,}; last loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()
    lines = options.text.read_text("utf-8").splitlines(keepends=True)
    tokenizer = train_tokenizer(lines)
    ids = torch.tensor([token for line in tokenizer(lines)["input_ids"] for token in line])
    learned, unseen = ids.tensor_split([len(ids) * 19 // 20])

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.hidden,
        intermediate_size=3 * options.hidden,
        num_hidden_layers=options.layers,
        num_attention_heads=options.hidden // HEAD_SIZE,
        max_position_embeddings=CONTEXT,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config).to(device)
    train(model, learned.to(device), options.batch, options.seconds)
    model.to(torch.bfloat16).save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
    openings = tokenizer.batch_decode(unseen.unfold(0, PROMPT_TOKENS, 2 * PROMPT_TOKENS).tolist())
    prompts = "".join(json.dumps({"prompt": each}) + "\n" for each in openings)
    (options.out / "prompts.jsonl").write_text(prompts)


if __name__ == "__main__":
    main()
