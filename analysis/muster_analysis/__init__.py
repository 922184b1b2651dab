"""What Muster knows: from observations to findings, plans and reports. Nothing here does I/O."""
