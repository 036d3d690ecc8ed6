budgets:
  - {per: tenant, window: day, usd: 500}
