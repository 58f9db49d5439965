"""A trainer says what each step scores, and defines the loss. It has no loop and knows no ranks."""
