"""Building a model in another format or precision."""
