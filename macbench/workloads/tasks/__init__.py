"""Prompts whose answers are scored."""
