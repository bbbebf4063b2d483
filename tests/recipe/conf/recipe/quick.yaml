# @package _global_
defaults:
  - custom
  - override /model: micro

fit_to_data: false
vocab:
  size: 20
train:
  step_seconds: 8
  epochs: 3
decode:
  methods: [greedy]
