"""Using a trained run: answers, evaluation and export."""
