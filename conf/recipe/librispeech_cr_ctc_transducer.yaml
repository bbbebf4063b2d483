# @package _global_
# icefall's published weights for CR-CTC beside the transducer.
defaults:
  - librispeech_cr_ctc

exp_dir: ${work_dir}/exp_cr_ctc_transducer
model:
  transducer: true
loss:
  ctc_weight: 0.1
  consistency_weight: 0.02
