# The digits demo on two hosts, with no server. It needs the secret gradkv-token: see docs/deploy.md.

# Gives rank 0 the name at which the others find it.
apiVersion: v1
kind: Service
metadata:
  name: digits
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: digits}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: digits
spec:
  completionMode: Indexed
  completions: 2  # Keep this, parallelism and WORLD_SIZE equal.
  parallelism: 2
  backoffLimit: 0  # A lost worker fails all of them, so one cannot be replaced alone.
  template:
    metadata:
      labels: {app.kubernetes.io/name: digits}
    spec:
      subdomain: digits
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: gradkv-worker:0.1.0
          command: [python, digits.py]
          env:
            - {name: GRADKV_TOKEN_FILE, value: /etc/gradkv/token}
            - name: GRADKV_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: WORLD_SIZE, value: "2"}
            - {name: OMP_NUM_THREADS, value: "1"}
            - {name: MASTER_ADDR, value: digits-0.digits}
            - {name: MASTER_PORT, value: "29500"}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/gradkv, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: token
          secret: {secretName: gradkv-token, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
