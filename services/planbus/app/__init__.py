"""The definition of an app and its tools, and the context that a tool receives."""
