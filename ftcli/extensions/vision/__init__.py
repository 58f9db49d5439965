"""Images. encoder.py turns each image into features, and extension.py gives those to the language model."""
