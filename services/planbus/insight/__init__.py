"""Explains a run from its log: where its time went and why it failed. Records in, plain data out."""
