"""`python -m tests.support.smollm_slice FOLDER`: a few real layers, for their real outliers."""

import sys

import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny_models import SMOLLM


def write_smollm_slice(folder, layers=4, vocab_size=4096):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
    model.model.layers = model.model.layers[:layers]
    model.config.num_hidden_layers = layers
    model.resize_token_embeddings(vocab_size)
    model.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    write_smollm_slice(sys.argv[1])
