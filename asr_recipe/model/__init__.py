"""The Zipformer encoder, the heads on top of it, and the folder that holds a trained model."""
