"""Hydra config groups, installed as asr_recipe.conf."""
