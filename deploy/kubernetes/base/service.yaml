apiVersion: v1
kind: Service
metadata: { name: maculens }
spec:
  selector: { app: maculens }
  ports: [{ name: http, port: 80, targetPort: http }]
