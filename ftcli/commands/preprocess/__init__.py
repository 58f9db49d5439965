"""What `preprocess` finds, as data."""
