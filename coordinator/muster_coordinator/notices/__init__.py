"""Telling people of events, through Apprise. It hears events, and reads only what clients can."""
