"""The operations that models are written in, and the back ends that run them."""
