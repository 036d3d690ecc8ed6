# The namespace and its NATS cluster. deploy.py fills in each <word>.
apiVersion: v1
kind: Namespace
metadata:
  name: <namespace>
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
  annotations: {planbus/authority: <authority>}
---
apiVersion: v1
kind: Service
metadata: {name: nats}
spec:
  clusterIP: None
  # The nodes have to find each other before any can be ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: nats}
  ports:
    - {name: clients, port: 4222}
    - {name: peers, port: 6222}
---
# KEDA starts from any node that is ready, and goes on to the consumer's leader.
apiVersion: v1
kind: Service
metadata: {name: nats-monitor}
spec:
  selector: {app.kubernetes.io/name: nats}
  ports:
    - {name: monitor, port: 8222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: nats}
spec:
  serviceName: nats
  replicas: 3
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {app.kubernetes.io/name: nats}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nats}
      # New accounts or certificates restart the nodes, one at a time.
      annotations: {planbus/files: <digest>}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: nats}
      containers:
        - name: nats
          image: <nats_image>
          args: [-c, nats.conf]
          workingDir: /etc/nats
          env: <env>
          ports:
            - {name: clients, containerPort: 4222}
            - {name: peers, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          # Only this one waits for every stream to catch up, so a rollout never has two nodes behind.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: "/healthz?js-server-only=true", port: monitor}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: files, mountPath: /etc/nats, readOnly: true}
            - {name: store, mountPath: /data}
      volumes:
        - name: files
          secret: {secretName: nats-files}
  volumeClaimTemplates:
    - metadata: {name: store}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: <volume>}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: nats}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: nats}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nats}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nats}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 4222}]
    - ports: [{port: 6222}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: nats}
    - ports: [{port: 8222}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: <keda_namespace>}
