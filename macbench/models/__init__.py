"""Finding, fetching, converting and describing model weights."""
