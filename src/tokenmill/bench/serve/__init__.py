"""Loading an OpenAI-compatible server over HTTP. Nothing here imports torch."""
