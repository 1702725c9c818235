"""The values of --endpoint."""

from macbench.backends.remote.dialects import messages, openai, responses

DIALECTS = {
    "chat": openai.CHAT,
    "completions": openai.COMPLETIONS,
    "messages": messages.MESSAGES,
    "responses": responses.RESPONSES,
}
