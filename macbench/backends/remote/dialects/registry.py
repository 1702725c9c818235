"""The values of --endpoint."""

from macbench.backends.remote.dialects import openai

DIALECTS = {"chat": openai.CHAT, "completions": openai.COMPLETIONS}
