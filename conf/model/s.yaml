encoder:
  layers: [2]
  dims: [192, 256, 256, 256, 256, 256]
  unmasked_dims: [192]
  feedforward_dims: [512, 768, 768, 768, 768, 768]
