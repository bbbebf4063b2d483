# @package _global_
# icefall's published AISHELL-1 model: characters, and a predictor that sees one token.
defaults:
  - aishell
  - override /vocab: char

exp_dir: ${work_dir}/exp_icefall
model:
  context_size: 1
