"""Erases all that a principal has stored. A client begins an erasure, and routers finish what it leaves."""
