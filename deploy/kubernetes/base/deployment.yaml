apiVersion: apps/v1
kind: Deployment
metadata: { name: maculens }
spec:
  selector:
    matchLabels: { app: maculens }
  template:
    metadata:
      labels: { app: maculens }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      automountServiceAccountToken: false
      # Otherwise the Service sets MACULENS_PORT, to a URL.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: maculens
          image: maculens
          ports: [{ name: http, containerPort: 8000 }]
          env:
            - name: MACULENS_API_KEYS
              valueFrom: { secretKeyRef: { name: maculens, key: api-keys } }
          resources:
            requests: { cpu: "2", memory: 1Gi }
            limits: { cpu: "2", memory: 3Gi } # a volume of 1 GB must fit
          startupProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          lifecycle:
            preStop: { exec: { command: [sleep, "5"] } } # until the Service stops sending
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
