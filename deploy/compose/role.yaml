# The processes of one user. With no port or name of its own, it takes any `--scale`.
image: <image>
pull_policy: never
command: <args>
environment: <env>
env_file: [{path: "./env/<name>.env", format: raw}]
labels: {planbus.files: <digest>}
volumes: ["./mounts/<name>:/etc/planbus:ro"]
deploy: {replicas: <replicas>}
healthcheck:
  test:
    - CMD
    - python
    - -c
    - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/readyz'); assert c.getresponse().status == 200
  interval: 10s
  start_period: 120s
restart: unless-stopped
# Reaps what tools and MCP servers leave behind.
init: true
stop_grace_period: <grace>s
read_only: true
# Docker mounts a tmpfs `noexec` unless told, and `uvx` and `npx` run what they fetch into HOME, which is here.
tmpfs: ["/tmp:exec"]
cap_drop: [ALL]
security_opt: ["no-new-privileges:true"]
