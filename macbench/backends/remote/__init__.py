"""Servers, measured over the timed socket."""
