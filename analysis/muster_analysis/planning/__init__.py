"""From an inventory and measurements to a plan. Pure functions throughout."""
