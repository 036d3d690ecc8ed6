triggers:
  morning:
    cron: "0 8 * * 1-5"
    zone: Europe/Berlin
    plan: plan.yaml
    input: {inbox: inbox, out: out}
    limits: {tokens: 500000}
