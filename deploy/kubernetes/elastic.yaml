# Three workers, each of which restarts by itself, on the servers of servers.yaml.
apiVersion: batch/v1
kind: Job
metadata:
  name: elastic
spec:
  completionMode: Indexed
  completions: 3  # Keep this, parallelism and WORLD_SIZE equal.
  parallelism: 3
  backoffLimit: 100  # For all workers together.
  successPolicy:  # A worker that restarts after the end has no job to join.
    rules: [{succeededCount: 2}]  # Keep it equal to --min-workers.
  template:
    metadata:
      labels: {app.kubernetes.io/name: elastic}
    spec:
      restartPolicy: OnFailure  # It comes back with its index, which is its rank.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: gradkv-worker:0.1.0
          command: [python, elastic.py, --min-workers, "2"]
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
            - {name: WORLD_SIZE, value: "3"}
            - {name: OMP_NUM_THREADS, value: "1"}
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
