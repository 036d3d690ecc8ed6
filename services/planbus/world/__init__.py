"""The world model: versioned facts, and the beliefs behind them. All its I/O is behind `FactStore`."""
