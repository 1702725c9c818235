"""Carrying out a plan. The supervisor owns samplers, disk and deadlines; a worker process owns the engine."""
