"""Where times come from: the figures of the hardware, or measurements."""
