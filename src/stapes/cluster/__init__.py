"""Serving and batch jobs on Ray. Ray is imported only after `connection.py` has set its variables."""
