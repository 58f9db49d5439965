"""From a recipe to finished objects. The only package that knows every part.

Before any weights are loaded: run_models.py, data.py and config.py. Then dataset.py, model.py, runner.py and
trainer.py, which run.py puts together.
"""
