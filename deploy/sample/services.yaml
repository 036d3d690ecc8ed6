services:
  router: {flags: [--policy, policy.yaml]}
  packing: {concurrency: 4, max_replicas: 4, grace: 70}
  shipping: {grace: 70}
