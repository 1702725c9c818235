"""Flags, presets and config files."""
