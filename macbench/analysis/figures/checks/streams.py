"""What a server's streams and counts cannot be trusted for."""

from collections.abc import Iterator

from macbench.analysis.figures.checks.wording import gravity, share
from macbench.analysis.figures.exchanges import Exchange
from macbench.core import codes
from macbench.core.findings import Finding


def findings(completed: list[Exchange]) -> Iterator[Finding]:
    def flawed(flaw: str) -> list[Exchange]:
        return [exchange for exchange in completed if exchange.flaw == flaw]

    if guessed := [exchange for exchange in completed if exchange.counted_by in ("tokenizer", "chunks")]:
        how = "the text, by the tokenizer" if guessed[0].counted_by == "tokenizer" else "chunks and words"
        remedy = "" if guessed[0].counted_by == "tokenizer" else None
        yield codes.TOKENS_ESTIMATED.of(
            f"The server sent no usable token counts, so they are estimates from {how}.", remedy
        )
    if lost := flawed("uncountable"):
        message = f"In {share(lost, completed)} the chunks held several tokens each and there was no count"
        yield codes.TOKENS_UNCOUNTABLE.of(f"{message}, so token rates are withheld.")
    if hidden := flawed("hidden"):
        message = f"In {share(hidden, completed)} the server counted tokens that it never streamed"
        yield codes.TOKENS_HIDDEN.of(f"{message}, so TTFT is late and decode speed is withheld.")
    if whole := flawed("unstreamed"):
        message = (
            f"{share(whole, completed)} arrived all at once, so TTFT is the whole wait and there is no decode speed."
        )
        yield codes.NOT_STREAMED.of(message, level=gravity(whole, completed, 0.5))
