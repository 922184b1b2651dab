"""The small process that parents one program and everything that it starts.

It relays and keeps their output, records what happens to them, and owns their teardown. It uses
only the standard library, and talks to the worker through a socket and the files of one folder.
"""

# In the shim's folder.
EVENTS = "events"  # lines of JSON, in space reserved beforehand so that a full disk loses none
CONTROL = "control"  # a pipe, for lines of JSON from the worker
LOCK = "lock"  # held for as long as the shim lives, and holds its pid
STOPPING = "stopping"  # appears once the ranks have been told to stop
WORK = "work"  # the job's own to write in

# The program's exit code if its owner cannot enter the job's folder.
CANNOT_ENTER = 126

# Marks every process of an attempt, for the day when its shim is killed.
MARK = "MUSTER_ATTEMPT"
