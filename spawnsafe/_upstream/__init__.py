"""The private names of Python, torch and torch_xla that spawnsafe relies on.

tests/upstream exercises each one, so that a new release breaks a test and not a user. Imports of torch are local,
because processes that never need torch load these modules too.
"""
