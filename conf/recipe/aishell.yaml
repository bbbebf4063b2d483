# @package _global_
# icefall's published training settings (60 epochs, 2 x 1,000 s a step, no noise), with an open vocabulary.
defaults:
  - override /vocab: char_bpe2000

corpus:
  name: aishell
data:
  min_seconds: 1
  max_seconds: 12
  buckets: 15
augment:
  time_warp: 20
schedule:
  reference_seconds: 2000
  lr_epochs: 18
  warmup_start: 0.5
train:
  epochs: 60
  step_seconds: 2000
