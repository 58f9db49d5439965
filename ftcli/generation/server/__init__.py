"""This package serves a model in this process through OpenAI's chat completions API.

`ftcli serve` uses it, and so does a run that trains the user's own agent. app.py takes HTTP requests in a background
thread, and puts each in a CallQueue. responder.py answers them as episodes, which the sampler batches.
"""
