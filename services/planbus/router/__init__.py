"""The router: a pure core that decides, and a shell that stores and sends."""
