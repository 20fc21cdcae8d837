"""Let a served model call a Python function, through OpenAI's client (pip install openai).

tokenmill serve ibm-granite/granite-3.1-1b-a400m-instruct
python examples/tool_calls.py [BASE_URL]
"""

import json
import sys

from openai import OpenAI

STOCK = {"apples": 412, "pears": 37}
TOOL = {
    "type": "function",
    "function": {
        "name": "count_stock",
        "description": "Count how many of a fruit the warehouse holds.",
        "strict": True,  # the server then holds the arguments to this schema
        "parameters": {
            "type": "object",
            "properties": {"fruit": {"type": "string", "enum": list(STOCK)}},
            "required": ["fruit"],
            "additionalProperties": False,
        },
    },
}


def count_stock(fruit: str) -> str:
    return json.dumps({"fruit": fruit, "in_stock": STOCK[fruit]})


base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=base_url, api_key="none")
options = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 100}
messages = [{"role": "user", "content": "How many pears does the warehouse hold?"}]

# With "auto", the model may answer without a call.
reply = client.chat.completions.create(
    messages=messages, tools=[TOOL], tool_choice="required", **options
)
messages.append(reply.choices[0].message)
for call in reply.choices[0].message.tool_calls:
    result = count_stock(**json.loads(call.function.arguments))
    print(f"{call.function.name}({call.function.arguments}) -> {result}")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

reply = client.chat.completions.create(
    messages=messages, tools=[TOOL], tool_choice="none", **options
)
print(reply.choices[0].message.content)
