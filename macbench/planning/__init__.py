"""From a command and its settings to a plan, and the order of its trials."""
