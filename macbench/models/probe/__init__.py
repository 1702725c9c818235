"""Asks an engine about a model without loading its weights, so that a new family needs no code here."""
