"""Caption image files in one batch: python examples/captions.py FILE..."""

import sys
from pathlib import Path

from tokenmill import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REQUEST = {"type": "text", "text": "Describe this image in one sentence."}

paths = [Path(name) for name in sys.argv[1:]]  # a string would be taken for a URL
if not paths:
    sys.exit(__doc__)
conversations = [
    [{"role": "user", "content": [{"type": "image", "path": path}, REQUEST]}] for path in paths
]

# One tile for each image, not up to 17: less detail, but quick on a CPU.
with LLM(MODEL, mm_processor_kwargs={"do_image_splitting": False}) as llm:
    results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=40))

for path, result in zip(paths, results, strict=True):
    print(f"{path.name}: {result.outputs[0].text.strip()}")
