"""Plumbing that knows nothing about models."""
