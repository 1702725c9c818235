"""Power, heat, memory and the machine's identity."""
