#!/bin/sh
# No exec, so the shell stays the parent. It has no handlers: a signal sent to it would end it.
python "$@"
code=$?
exit $code
