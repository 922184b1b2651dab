"""Programs that run in the job's interpreter, under a shim.

Muster may not be installed there, so they use only torch and the standard library of Python 3.8.
Each imports torch as soon as it starts, and then waits for its order, which hides the import
behind whatever the worker is still deciding.
"""
