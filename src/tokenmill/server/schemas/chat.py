"""The body of /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from tokenmill.config.sampling import MAX_LOGPROBS
from tokenmill.server.errors import ApiError
from tokenmill.server.limits import MAX_TOOLS
from tokenmill.server.schemas.base import Body, Items, expecting
from tokenmill.server.schemas.generation import GenerationFields
from tokenmill.text.replies import Tool, ToolUse

_PARTS = (
    'A string, or a list of parts: {"type": "text", "text": ...}, '
    '{"type": "image_url", "image_url": {"url": ..., "detail": ...}}, '
    '{"type": "video", "video": [URL, ...], "fps": ...} or '
    '{"type": "video_url", "video_url": {"url": "data:video/jpeg;base64,FRAME,FRAME,..."}}.'
)


class FunctionCall(Body):
    name: str
    arguments: Annotated[str | dict[str, Any], expecting("JSON text or an object")] = "{}"


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    model_config = ConfigDict(extra="allow")  # a template may read more, such as `name`

    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]
    content: Annotated[
        str | Items[dict[str, Any]] | None, expecting("a string or a list of parts")
    ] = Field(None, description=_PARTS)
    tool_calls: Items[ToolCall] = Field([])
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(str(part["text"]) for part in self.content if "text" in part)
        return self.content or ""


class FunctionDefinition(Body):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolDefinition(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversation(Body):
    """All that decides a chat's prompt."""

    messages: Items[Message] = Field(min_length=1)
    tools: Items[ToolDefinition] = Field([], max_length=MAX_TOOLS)
    functions: Items[FunctionDefinition] = Field([], max_length=MAX_TOOLS)  # the older form
    documents: Items[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    mm_processor_kwargs: dict[str, Any] | None = Field(
        None, description="How this request's images are resized, such as max_pixels."
    )
    reasoning_effort: str | None = None
    verbosity: str | None = None

    @property
    def may_compile(self) -> bool:
        return bool(self.tools or self.functions or self.chat_template) or super().may_compile

    @property
    def all_tools(self) -> list[ToolDefinition]:
        return self.tools or [ToolDefinition(function=each) for each in self.functions]

    @property
    def opens_a_turn(self) -> bool:
        if self.add_generation_prompt is None:
            return not self.continue_final_message
        return self.add_generation_prompt

    def template_variables(self) -> dict[str, Any]:
        hints = self.model_dump(include={"reasoning_effort", "verbosity"}, exclude_none=True)
        if self.reasoning_effort:
            hints["enable_thinking"] = self.reasoning_effort != "none"
        return hints | self.chat_template_kwargs


class ChatRequest(Conversation, GenerationFields):
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice,
        expecting("'none', 'auto', 'required', a named function or allowed_tools"),
    ] = "auto"
    function_call: Annotated[
        Literal["none", "auto"] | FunctionName, expecting("'none', 'auto' or a name")
    ] = "auto"
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] | None = None
    echo: bool = False
    include_reasoning: bool = True

    @property
    def uses_functions(self) -> bool:
        """If so, the reply has one `function_call` in place of `tool_calls`."""
        return bool(self.functions) and not self.tools

    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def tool_use(self) -> ToolUse | None:
        tools = self._tools_by_name()
        choice = self.function_call if self.uses_functions else self.tool_choice
        parallel = self.parallel_tool_calls and not self.uses_functions
        match choice:
            case NamedTool(function=FunctionName(name=name)) | FunctionName(name=name):
                names, mode, parallel = [name], "required", False
            case AllowedToolsChoice(allowed_tools=allowed):
                names, mode = [tool.function.name for tool in allowed.tools], allowed.mode
            case _:
                names, mode = list(tools), choice
        if unknown := [name for name in names if name not in tools]:
            raise ApiError(400, f"there is no tool named {unknown[0]!r}", param="tool_choice")
        if mode == "required" and not names:
            raise ApiError(400, "tool_choice needs at least one tool", param="tool_choice")
        if not tools:
            return None
        if mode == "none" or not names:
            return ToolUse(list(tools.values()), required=False, parallel=False, forbidden=True)
        allowed_tools = [tools.pop(name) for name in dict.fromkeys(names)]
        return ToolUse(
            allowed_tools, required=mode == "required", parallel=parallel, withheld=list(tools)
        )

    def _tools_by_name(self) -> dict[str, Tool]:
        tools: dict[str, Tool] = {}
        for each in (tool.function for tool in self.all_tools):
            if each.name in tools:
                raise ApiError(400, f"two tools are named {each.name!r}", param="tools")
            tools[each.name] = Tool(each.name, each.parameters, strict=bool(each.strict))
        return tools
