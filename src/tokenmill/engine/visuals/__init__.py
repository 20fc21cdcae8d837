"""A request's images and videos, from what its sender wrote to pixels in the engine.

`attachments` finds them, `frames` reads their headers, `sketch` makes room for them in the
prompt, and `studio` decodes and resizes them once the request has been submitted.
"""
