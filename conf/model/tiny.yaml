# For a CPU. The usual front end alone would cost more than all of this.
encoder:
  front_end_channels: [4, 8, 16]
  factors: [2, 4, 2]
  layers: [1]
  dims: [96]
  unmasked_dims: [96]
  feedforward_dims: [192]
  heads: [4]
  query_dims: [16]
  kernels: [15]
predictor_dim: 96
joiner_dim: 96
attention_layers: 2
attention_dim: 96
attention_heads: 4
attention_head_dim: 24
attention_feedforward_dim: 192
