"""The schemas of requests and replies, by API.

A request is a pydantic model, which its route validates. A reply is a TypedDict: mypy checks the code that
builds it and pydantic describes it in /openapi.json, but sending it costs no validation and no copy.
"""
