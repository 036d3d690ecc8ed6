"""The nats-server that planbus runs for itself when it is given no other.

All of it blocks, so call it through `asyncio.to_thread`.
"""
