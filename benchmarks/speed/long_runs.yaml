limits: {replans: 10000}
