rules:
  - {tool: hurry, approval_expires: 2}
  - {tool: wire, self_approval: false}
