# Every key, its default and its meaning are in the dataclasses that asr_recipe/config.py gathers.
# `asr-recipe run --show-config` prints the result.
defaults:
  - schema
  - _self_
  - vocab: bpe500
  - model: m
  - recipe: demo

work_dir: work/${corpus.name}
model:
  ctc: ${above_zero:${loss.ctc_weight}}
  attention_decoder: ${above_zero:${loss.attention_weight}}
