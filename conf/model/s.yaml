encoder:
  layers: [2]
  dims: [192, 256, 256, 256, 256, 256]
  unmasked_dims: [192]
  feedforward_dims: [512, 768, 768, 768, 768, 768]
attention_layers: 4
attention_dim: 256
attention_heads: 4
attention_feedforward_dim: 1024
