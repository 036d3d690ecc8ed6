"""What a namespace stores: one class for each kind of data."""
