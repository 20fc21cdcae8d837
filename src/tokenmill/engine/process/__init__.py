"""The engine in a process of its own, so that it shares no interpreter with a server."""
