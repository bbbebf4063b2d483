# @package _global_
# The demo in Mandarin, in AISHELL-1's layout.
defaults:
  - demo
  - override /vocab: char_bpe2000

work_dir: work/demo_zh
corpus:
  name: aishell
