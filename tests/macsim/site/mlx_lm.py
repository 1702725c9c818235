"""Only ever imported."""
