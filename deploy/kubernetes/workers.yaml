# The digits demo on two workers and the servers of servers.yaml. Apply it once those are ready.

# Only for the demo's twin under DistributedDataParallel. gradkv's workers meet on the servers.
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
          command: [python, digits.py, --store, distributed]
          env:
            - {name: GRADKV_SERVERS, value: "gradkv-0.gradkv:29600,gradkv-1.gradkv:29600"}
            - {name: GRADKV_TOKEN_FILE, value: /etc/gradkv/token}
            - {name: GRADKV_TLS_CA, value: /etc/gradkv-tls/tls.crt}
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
            - {name: tls, mountPath: /etc/gradkv-tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: token
          secret: {secretName: gradkv-token, defaultMode: 0440}
        - name: tls  # The certificate, and not its key.
          secret: {secretName: gradkv-tls, items: [{key: tls.crt, path: tls.crt}]}
        - name: tmp
          emptyDir: {}
