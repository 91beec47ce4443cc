"""Warm starts: children that have imported the libraries before they are needed.

A warm start hands its Process to an idle child of this process. client.py gets those from one of two sources:
fork_server.py forks them on demand on Linux, and spares.py starts fresh interpreters ahead of need elsewhere.
"""
