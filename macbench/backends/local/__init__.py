"""Engines that run in the worker process."""
