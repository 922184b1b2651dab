# For Kubernetes 1.26 or newer, which has podFailurePolicy.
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
  # How many pods may be replaced. When one loss stops the others too, each of them counts, so
  # allow a few for each pod.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # An evicted or preempted pod is replaced without counting.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # These are Muster's verdicts on the job, after its own restarts. A pod that was killed, or
      # that lost pod 0, exits with another code and is replaced.
      - action: FailJob
        onExitCodes:
          containerName: train
          operator: In
          values: [1, 2, 3, 4, 5, 7]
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
          # The pod of a dead node is replaced only once that node is deleted or tainted as out of
          # service. The others wait this long for it.
          command: [muster, run, --max-restarts=2, --join-timeout=15m, train.py]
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
