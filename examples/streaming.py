"""Print an answer as it is written, from asyncio. Without it, a plain `for` does the same."""

import asyncio

from tokenmill import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


async def answer(llm: LLM, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    prompt = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    params = SamplingParams(temperature=0, max_tokens=40)
    handle = llm.generate_async(prompt, params, streaming=True)
    try:
        async for update in handle:
            print(update.outputs[0].text_diff, end="", flush=True)
    finally:
        handle.abort()  # cancelling this task would leave the request running
    print()


with LLM(MODEL) as llm:
    asyncio.run(answer(llm, "Why is the sky blue?"))
