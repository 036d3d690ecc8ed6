"""What users write: apps, tools and the context that a tool receives."""
