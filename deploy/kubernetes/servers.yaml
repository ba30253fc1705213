# Needs two secrets first, gradkv-token and gradkv-tls. docs/deploy.md has the commands.

# Headless: each server holds its own slices, so a worker must reach each one by name.
apiVersion: v1
kind: Service
metadata:
  name: gradkv
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: gradkv-server}
  ports:
    - {name: grpc, port: 29600}
    - {name: metrics, port: 29601}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gradkv
spec:
  replicas: 2  # GRADKV_SERVERS in workers.yaml lists them.
  serviceName: gradkv
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}  # Restarting a server fails its jobs, so you choose when.
  selector:
    matchLabels: {app.kubernetes.io/name: gradkv-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradkv-server}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:  # Two servers on one node would share its link.
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: gradkv-server}
      containers:
        - name: server
          image: gradkv-server:0.1.0
          args:
            - --listen=0.0.0.0:29600
            - --metrics=0.0.0.0:29601
            - --threads=2
            - --tls-cert=/etc/gradkv-tls/tls.crt
            - --tls-key=/etc/gradkv-tls/tls.key
          env:
            - {name: GRADKV_TOKEN_FILE, value: /etc/gradkv/token}
            - {name: GRADKV_TLS_CA, value: /etc/gradkv-tls/tls.crt}  # For `gradkv status`.
          ports:
            - {name: grpc, containerPort: 29600}
            - {name: metrics, containerPort: 29601}
          readinessProbe:  # The kubelet's gRPC probes cannot speak TLS.
            httpGet: {port: 29601, path: /metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:  # Patient, because a restart fails every job.
            httpGet: {port: 29601, path: /metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}  # The server allows its jobs 80% of this.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/gradkv, readOnly: true}
            - {name: tls, mountPath: /etc/gradkv-tls, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: gradkv-token, defaultMode: 0440}
        - name: tls
          secret: {secretName: gradkv-tls, defaultMode: 0440}
