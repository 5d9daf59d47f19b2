"""Bytes into samples: decoding, channels, resampling and cutting at pauses."""
