# For Kubeflow's training operator 1.7 or newer, which sets PET_NNODES, PET_NODE_RANK and
# PET_MASTER_ADDR. An older one does not, and each pod would then train alone.
# First: kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      # Replaces a pod that a signal has ended. Muster's own verdicts end the job.
      restartPolicy: ExitCode
      template: &pod
        spec:
          terminationGracePeriodSeconds: 45
          containers:
            - name: pytorch
              image: your-image-with-torch-and-muster
              command: [muster, run, --gpus=all, --max-restarts=2, --join-timeout=15m, train.py]
              env:
                - name: MUSTER_SECRET
                  valueFrom:
                    secretKeyRef: {name: train, key: secret}
              resources:
                limits:
                  nvidia.com/gpu: 2
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm
              emptyDir: {medium: Memory}
    Worker:
      replicas: 1
      restartPolicy: ExitCode
      template: *pod
