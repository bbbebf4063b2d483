# The defaults of asr_recipe/model/config.py.
{}
