# @package _global_
# icefall's published Zipformer-M run: 30 epochs, 4 x 1,000 s a step, MUSAN.
corpus:
  name: librispeech
  noise: musan
text:
  punctuation: keep  # so that words such as HONESTY' are scored as they are everywhere else
data:
  min_seconds: 1
  max_seconds: 20
