"""What a speed did over time. Knows nothing about models."""
