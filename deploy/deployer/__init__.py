"""Turns one description of an app's users into local processes, a Compose project or Kubernetes objects."""
