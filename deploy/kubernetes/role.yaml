# The processes of one user.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: <name>
  labels: {planbus/user: <name>}
spec:
  replicas: <replicas>
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {planbus/user: <name>}
  template:
    metadata:
      labels: {planbus/user: <name>}
      annotations: {planbus/files: <digest>}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # At SIGTERM it takes no more work, and finishes what it has.
      terminationGracePeriodSeconds: <grace>
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {planbus/user: <name>}
      containers:
        - name: planbus
          image: <image>
          args: <args>
          env: <env>
          envFrom:
            - secretRef: {name: <name>-env}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          # Slow to act, since a restart leaves the outcomes of the calls under way unknown.
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: files, mountPath: /etc/planbus, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: files
          secret: {secretName: <name>-files}
        - name: tmp
          emptyDir: {}
