"""The engine turns requests into tokens. It knows no model family by name and no HTTP.

Callers use `client.async_engine`. It talks over a socket to `worker`, which runs the loop in `core`, which
hands each request to a `Stepper`: the one in `decoder`, or one of `steppers`.
"""
