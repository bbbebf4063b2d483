# @package _global_
# icefall's published CR-CTC weights and batch (4 x 700 s a step, each utterance counted once), for CTC alone.
defaults:
  - librispeech

exp_dir: ${work_dir}/exp_cr_ctc
model:
  transducer: false
loss:
  ctc_weight: 1.0
  consistency_weight: 0.2
schedule:
  reference_seconds: 2800
train:
  step_seconds: 2800
