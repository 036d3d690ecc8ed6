"""Which policy governs a run, and how policies are stored."""
