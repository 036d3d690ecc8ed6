users:
  router: {role: router}
  planner: {role: planner, app: app.py}
  packing: {role: executor, app: app.py, grant: packing.yaml, world: none}
  shipping: {role: executor, app: app.py, grant: shipping.yaml}
  console: {role: [client, approver]}
  client: {role: client}
  operator: {role: [client, approver]}
  admin: {role: admin}
