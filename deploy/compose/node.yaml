# One node of the NATS cluster. deploy.py fills in each <word>.
image: <nats_image>
command: [-c, nats.conf]
working_dir: /etc/nats
environment: <env>
# A new configuration has to make a new container.
labels: {planbus.files: <digest>}
volumes: ["./mounts/nats:/etc/nats:ro", "<name>:/data"]
ports: ["127.0.0.1:<port>:4222"]
healthcheck:
  test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
  interval: 5s
  start_period: 60s
restart: unless-stopped
stop_grace_period: 30s
read_only: true
cap_drop: [ALL]
security_opt: ["no-new-privileges:true"]
