# @package _global_
# icefall's published weights for CR-CTC beside the attention decoder.
defaults:
  - librispeech_cr_ctc

exp_dir: ${work_dir}/exp_cr_ctc_attention
loss:
  ctc_weight: 0.1
  consistency_weight: 0.02
  attention_weight: 0.9
