"""Creates and sizes the streams of a namespace, within the limits of its account."""
