"""From the text of a reply to reasoning, content and tool calls."""

from tokenmill.text.replies.events import Content, Event


class ReplyParser:
    def push(self, text: str) -> list[Event]:
        return [Content(text)]

    def finish(self, *, complete: bool) -> list[Event]:
        return []
