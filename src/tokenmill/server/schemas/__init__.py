"""The bodies of requests. Unknown fields are ignored, and null stands for the default."""
