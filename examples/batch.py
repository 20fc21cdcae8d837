"""Answer many questions in one call, so that they share the engine's steps."""

from tokenmill import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTRIES = ["France", "Japan", "Italy", "Egypt"]

questions = [f"What is the capital of {country}?" for country in COUNTRIES]
conversations = [[{"role": "user", "content": question}] for question in questions]

with LLM(MODEL) as llm:
    results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=20))

for question, result in zip(questions, results, strict=True):  # results keep the order
    answer = result.outputs[0]
    print(question, answer.text + ("..." if answer.finish_reason == "length" else ""))
