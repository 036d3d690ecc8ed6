"""JSON Schema: validation at a bounded cost, and reasoning about schemas."""
