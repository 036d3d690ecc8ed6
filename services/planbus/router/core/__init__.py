"""What follows each message. No I/O, no clock, no randomness."""
