"""Messages and records as bytes, with large values stored as blobs."""
