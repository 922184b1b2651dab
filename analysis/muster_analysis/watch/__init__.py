"""From observations of ranks to verdicts. Time is passed in."""
