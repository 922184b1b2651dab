"""A third of a short job's time would go into collecting torch's objects, none of them garbage."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
