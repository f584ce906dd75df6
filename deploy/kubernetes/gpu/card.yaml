apiVersion: apps/v1
kind: Deployment
metadata: { name: maculens }
spec:
  template:
    spec:
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      containers:
        - name: maculens
          env: [{ name: MACULENS_DEVICE, value: cuda }]
          # Decoding keeps the cores busier than the card, so the autoscaler watches the cores.
          # Let the device plugin share each card between several pods.
          resources:
            requests: { cpu: "4", memory: 4Gi }
            limits: { cpu: "4", memory: 8Gi, nvidia.com/gpu: 1 }
