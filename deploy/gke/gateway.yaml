apiVersion: apps/v1
kind: Deployment
metadata:
  name: glm-gateway
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: glm-jax, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: glm-jax, app.kubernetes.io/component: gateway}
    spec:
      serviceAccountName: glm-jax
      terminationGracePeriodSeconds: 330  # Longer than the pause below and --drain_timeout.
      securityContext: {runAsNonRoot: true, runAsUser: 65532}
      containers:
        - name: gateway
          image: glm-jax
          # One flag for each group, and never a Service that balances: decode must reach the very prefill worker
          # that the gateway chose.
          args:
            - serving.gateway
            - --model_path=$(MODEL_PATH)
            - --host=0.0.0.0
            - --port=30000
            - --prefill=http://glm-prefill-0.glm-prefill:30001
            - --decode=http://glm-decode-0.glm-decode:30002
          envFrom:
            - configMapRef: {name: glm-settings}
          env:
            - {name: XDG_CACHE_HOME, value: /tmp}
            - name: GLM_JAX_API_KEY
              valueFrom: {secretKeyRef: {name: glm-keys, key: api}}
            - name: GLM_JAX_ADMIN_API_KEY
              valueFrom: {secretKeyRef: {name: glm-keys, key: admin, optional: true}}
            - name: GLM_JAX_WORKER_API_KEY
              valueFrom: {secretKeyRef: {name: glm-keys, key: worker}}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          lifecycle: {preStop: {sleep: {seconds: 5}}}  # Until the Service has stopped sending it new requests.
          # /health fails while a role has no worker. Restarting the gateway would not help, so liveness ignores it.
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2}
          startupProbe: {tcpSocket: {port: http}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {tcpSocket: {port: http}}
---
apiVersion: v1
kind: Service
metadata:
  name: glm-gateway
spec:
  selector: {app.kubernetes.io/name: glm-jax, app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 30000, targetPort: http}
