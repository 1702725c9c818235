"""Engines and servers behind one interface, `macbench.requests.Backend`."""
