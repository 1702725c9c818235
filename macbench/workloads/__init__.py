"""A workload is a prompt source, an arrival policy and a stop rule, driven by one controller."""
