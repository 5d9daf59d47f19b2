"""Many machines, on Ray. Ray is imported only once `connection.py` has set its variables."""
