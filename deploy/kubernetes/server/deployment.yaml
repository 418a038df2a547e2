# It has no `replicas`, so that applying it keeps the number that `kubectl scale` or an autoscaler has set.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  strategy: # a pod stops only once its successor is ready, which takes a spare GPU
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  minReadySeconds: 30
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      app.kubernetes.io/name: llm
      track: baseline
  template:
    metadata:
      labels:
        app.kubernetes.io/name: llm
        attention: weft
        track: baseline
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT
      terminationGracePeriodSeconds: 150
      containers:
        - name: server
          image: weft-vllm
          args:
            - Qwen/Qwen3-0.6B
            - --attention-backend=WEFT
            - --shutdown-timeout=120 # without it, vLLM aborts the requests that it is running
          envFrom:
            - secretRef: { name: llm, optional: true } # HF_TOKEN, VLLM_API_KEY
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            limits:
              nvidia.com/gpu: 1
          startupProbe: # half an hour to download, compile and capture
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # requests keep coming until every node has learnt that the pod is leaving
              exec: { command: [sleep, "15"] }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 8Gi }
        - name: cache # Triton's kernels, vLLM's compiled graphs and the model's weights
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  requests:
                    storage: 100Gi
