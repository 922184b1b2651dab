"""Hosting a coordinator and a worker in this process, on one node or on several."""
