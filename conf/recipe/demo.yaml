# @package _global_
# A small synthetic corpus in LibriSpeech's layout, with a schedule that learns it in minutes on a CPU.
defaults:
  - override /model: tiny

work_dir: work/demo
corpus:
  name: librispeech
  demo: true
model:
  normalise_features: true
loss:
  ctc_weight: 1.0
schedule:
  kind: plan
  lr: 0.04
augment:
  time_warp: 0
  frequency_mask_width: 10
  time_mask_fraction: 0.05
train:
  step_seconds: 25
  epochs: 7
  optimiser: muon
average:
  fraction: 0.1
