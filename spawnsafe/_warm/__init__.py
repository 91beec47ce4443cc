"""Warm starts: children that have done their imports before they are needed.

A warm start hands its Process to an idle child of this process. client.py gets those from one of two sources:
fork_server.py forks them on demand on Linux, and spares.py starts fresh interpreters ahead of need elsewhere.
On Linux, templates.py goes further for DataLoader workers, and forks them with the project and the dataset loaded.
"""
