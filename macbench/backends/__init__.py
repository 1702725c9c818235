"""Engines and servers behind one interface, `macbench.core.backend.Backend`."""
