"""From a recipe to finished objects. The only package that knows every part.

In order: tokenizer.py, data.py, model.py, engine.py and trainer.py. run.py puts them together.
"""
