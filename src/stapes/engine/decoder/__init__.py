"""Serving next-token decoders: the scheduler, the paged cache's pool, the model runner and the sampler."""
