rules:
  - {tool: hurry, approval_expires: 2}
