# It speaks plain HTTP. An Ingress in front of it needs TLS, and the console its name in --allow-host.
apiVersion: v1
kind: Service
metadata:
  name: console
  labels: {planbus/user: console}
spec:
  selector: {planbus/user: console}
  ports:
    - {name: http, port: 8420}
