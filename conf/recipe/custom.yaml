# @package _global_
# Your own data.
fit_to_data: true
corpus:
  name: custom
features:
  sample_rate: null
model:
  normalise_features: true
loss:
  ctc_weight: 1.0
schedule:
  kind: plan
  lr: 0.04
train:
  optimiser: muon
average:
  fraction: 0.1
