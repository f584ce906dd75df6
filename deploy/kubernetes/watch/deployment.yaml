apiVersion: apps/v1
kind: Deployment
metadata: { name: maculens-watch }
spec:
  replicas: 1 # a second would double no report, and would save no work
  selector:
    matchLabels: { app: maculens-watch }
  template:
    metadata:
      labels: { app: maculens-watch }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: watch
          image: maculens
          args: [watch, --metrics-port, "8000"]
          ports: [{ name: metrics, containerPort: 8000 }]
          envFrom: [{ secretRef: { name: maculens-pacs } }] # MACULENS_PACS_URL, and its credentials
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { cpu: "2", memory: 3Gi }
          startupProbe:
            httpGet: { path: /metrics, port: metrics }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /metrics, port: metrics }
            timeoutSeconds: 5
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
