"""Messages between live processes: broadcasts, requests, presence and direct calls."""
