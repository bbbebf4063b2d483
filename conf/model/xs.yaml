encoder:
  layers: [1, 1, 2, 2, 1, 1]
  dims: [128, 160, 192, 192, 192, 160]
  unmasked_dims: [128]
  feedforward_dims: [384, 384, 512, 512, 512, 384]
  heads: [4]
predictor_dim: 256
joiner_dim: 256
attention_layers: 3
attention_dim: 192
attention_heads: 4
attention_head_dim: 48
attention_feedforward_dim: 512
