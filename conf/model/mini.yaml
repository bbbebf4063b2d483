# For a CPU and a few hours of speech: tiny, but wider, and deeper where frames are cheap.
defaults:
  - tiny

encoder:
  layers: [1, 3, 1]
  dims: [128]
  unmasked_dims: [128]
  feedforward_dims: [256]
predictor_dim: 192
joiner_dim: 128
