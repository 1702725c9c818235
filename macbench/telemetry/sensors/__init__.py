"""Programs that print power samples, and their readers."""
