# For Kubeflow's training operator, which sets the PET_* variables that Muster reads.
# First: kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          terminationGracePeriodSeconds: 45
          containers:
            - name: pytorch
              image: your-image-with-torch-and-muster
              command: [muster, run, --gpus=all, --max-restarts=2, train.py]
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
      restartPolicy: Never
      template: *pod
