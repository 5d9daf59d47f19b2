"""The back end of native kernels, with its int8 layers and their cache on disk."""
