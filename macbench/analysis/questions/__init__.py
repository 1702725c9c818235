"""What a run's figures say in answer to a question."""
