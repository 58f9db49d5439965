"""Handles the images of rows: their files, the token ids that stand for them, and their pixels."""
