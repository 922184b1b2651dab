# First: kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # Muster counts the restarts.
  backoffLimit: 0
  template:
    spec:
      # The Service's name. With it, every pod finds pod 0.
      subdomain: train
      restartPolicy: Never
      # Longer than --shutdown-timeout, so that the script can save.
      terminationGracePeriodSeconds: 45
      containers:
        - name: train
          image: your-image-with-torch-and-muster
          command: [muster, run, --max-restarts=2, train.py]
          env:
            # As completions, which a pod is not told.
            - name: PET_NNODES
              value: "2"
            - name: MUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: train, key: secret}
          resources:
            limits:
              nvidia.com/gpu: 2
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # A container's own 64 MiB are too few for NCCL and for loader workers.
        - name: shm
          emptyDir: {medium: Memory}
