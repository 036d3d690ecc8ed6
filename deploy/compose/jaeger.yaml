# It keeps traces in memory.
image: <jaeger_image>
command: [--set, "receivers.otlp.protocols.http.endpoint=0.0.0.0:4318"]
ports: ["127.0.0.1:16686:16686"]
mem_limit: 1g
restart: unless-stopped
cap_drop: [ALL]
security_opt: ["no-new-privileges:true"]
