"""What a response costs, in dollars."""
