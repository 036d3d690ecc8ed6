# Every call is checked against these rules and counted in these budgets, and none is refused.
rules:
  - {tool: "*_add", args: {properties: {n: {minimum: 1000000}}, required: [n]}, review: ask}
  - {effect: write, principal: {tenant: suspended}, review: deny}
  - {effect: write, retries: {attempts: 2}}
  - {principal: {tenant: trial}, limits: {steps: 10}}
budgets:
  - {per: tenant, window: day, usd: 50, runs: 100000}
