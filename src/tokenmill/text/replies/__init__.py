"""Replies with more in them than prose: tool calls and reasoning."""

from tokenmill.text.replies.dialect import Dialect, ReplyPlan
from tokenmill.text.replies.events import CallArguments, CallStart, Content, Event, Reasoning
from tokenmill.text.replies.parser import ReplyParser
from tokenmill.text.replies.tools import Tool, ToolUse

__all__ = [
    "CallArguments",
    "CallStart",
    "Content",
    "Dialect",
    "Event",
    "Reasoning",
    "ReplyParser",
    "ReplyPlan",
    "Tool",
    "ToolUse",
]
