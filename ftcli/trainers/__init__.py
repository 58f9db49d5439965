"""What to score and the loss. A trainer has no loop and knows no ranks."""
