"""The models that tell speakers apart, beside any family: a segmentation, and two voice models."""
