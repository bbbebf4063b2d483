encoder:
  front_end_channels: [2, 4, 4]
  factors: [2]
  layers: [1]
  dims: [16]
  unmasked_dims: [8]
  feedforward_dims: [16]
  heads: [2]
  query_dims: [4]
  kernels: [5]
predictor_dim: 8
joiner_dim: 8
causal: true
