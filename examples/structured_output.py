"""Turn sentences into records. The answer can only be JSON that fits the pydantic model."""

from pydantic import BaseModel, Field

from tokenmill import LLM, SamplingParams, StructuredOutputsParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = ["The Nile is 6650 km long.", "The Amazon runs for 6400 km."]


class River(BaseModel):
    name: str = Field(max_length=30)  # bounds make sure that the answer ends
    length_km: int = Field(ge=0, le=10_000)


# The model does not see the schema, so the prompt says what is wanted.
request = "Give the river's name and its length in km, as JSON."
conversations = [[{"role": "user", "content": f"{text}\n{request}"}] for text in SENTENCES]
params = SamplingParams(
    temperature=0, max_tokens=200, structured_outputs=StructuredOutputsParams(json=River)
)

with LLM(MODEL) as llm:
    for result in llm.chat(conversations, params):
        print(repr(River.model_validate_json(result.outputs[0].text)))
