"""/v1/chat/completions."""

from collections.abc import Iterable

from tokenmill.server.images import Unopened, once_open
from tokenmill.server.model import Rendered, ServedModel
from tokenmill.server.reply import Cursor, Json, Reply
from tokenmill.server.schemas.chat import ChatRequest
from tokenmill.text.replies import CallArguments, CallStart, Content, Event, Reasoning


def answer_chat(model: ServedModel, body: ChatRequest) -> Reply | Unopened[Reply]:
    """Renders the template, tokenizes and compiles: work for a worker thread."""
    model.check_name(body.model)
    rendered = model.text.render(body, model.sketcher)
    return once_open(rendered.draft, lambda: ChatReply(model, body, rendered))


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatRequest, rendered: Rendered) -> None:
        draft, dialect = rendered
        plan = dialect.plan(draft.text or "", tool_use=body.tool_use(), answer=body.structure())
        params = body.sampling_params(
            model.max_model_len,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.num_logprobs(),
            structured_outputs=plan.structured_outputs,
        )
        prepared = model.prepare(
            [draft],
            params,
            body,
            add_special_tokens=body.add_special_tokens,
            shown_tokens=plan.shown_tokens,
        )
        super().__init__(model, body, prepared)
        self._parsers = [plan.new_parser() for _ in range(body.n)]
        self._have_called: set[int] = set()
        self._include_reasoning = body.include_reasoning
        self._calls_field = "function_call" if body.uses_functions else "tool_calls"
        last = body.messages[-1]
        self._echo = last.text if body.echo and last.role == "assistant" else ""
        self._logprobs = self._writer(body.top_logprobs) if body.logprobs else None

    def whole(self) -> Json:
        choices = []
        for cursor in self._cursors:
            choice = self._next_choice(cursor)
            message = {"role": "assistant", "content": None, "refusal": None} | choice.pop("delta")
            if self._echo or not (message["content"] or self._calls_field in message):
                message["content"] = self._echo + (message["content"] or "")
            for call in message.get("tool_calls", ()):
                del call["index"]
            choices.append({"message": message, **choice})
        about_prompt = self._about_prompt(self.requests[0])
        return {**self._envelope, "choices": choices, "usage": self._usage(), **about_prompt}

    def _news(self, cursor: Cursor) -> list[Json]:
        # The role waits for the first token: load testers time whichever chunk comes first.
        chunks = [] if cursor.tokens_given else [self._opening(cursor)]
        choice = self._next_choice(cursor)
        if choice["delta"] or choice["finish_reason"] or self._logprobs or self._return_token_ids:
            chunks.append(self._chunk(choice))
        return chunks

    def _opening(self, cursor: Cursor) -> Json:
        delta = {"role": "assistant", "content": self._echo}
        choice = {"index": cursor.index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._chunk(choice) | self._about_prompt(cursor.request)

    def _next_choice(self, cursor: Cursor) -> Json:
        piece = cursor.advance()
        delta = {"content": piece.text}
        if (parser := self._parsers[cursor.index]) is not None:
            events = parser.push(piece.text)
            if piece.finish_reason:
                by_itself = piece.finish_reason == "stop" and cursor.choice.stop_reason is None
                events += parser.finish(complete=by_itself)
            if parser.reasoning_was_answer and not self.streaming:
                events = [event for event in events if not isinstance(event, Reasoning)]
            delta = self._delta(events)
            if self._calls_field in delta:
                self._have_called.add(cursor.index)
            if piece.finish_reason == "stop" and cursor.index in self._have_called:
                piece = piece._replace(finish_reason=self._calls_field)
        logprobs = self._logprobs and self._logprobs.for_chat(piece.scores)
        ending = self._ending(cursor, piece)
        return {"index": cursor.index, "delta": delta, "logprobs": logprobs, **ending}

    def _delta(self, events: Iterable[Event]) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}
        for event in events:
            match event:
                case Content(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text) if self._include_reasoning:
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + text
                case CallStart(index, call_id, name):
                    function = {"name": name, "arguments": ""}
                    calls[index] = {"id": call_id, "type": "function", "function": function}
                case CallArguments(index, text):
                    call = calls.setdefault(index, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        if calls and self._calls_field == "tool_calls":
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        elif 0 in calls:
            delta["function_call"] = calls[0]["function"]
        return delta
