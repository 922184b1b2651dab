# Eight GPUs joined by NVSwitch. Someone works on one of them outside the queue.
model: A100-SXM4-80GB
memory_gib: 80
links: |
  X     NV12  NV12  NV12  NV12  NV12  NV12  NV12
  NV12  X     NV12  NV12  NV12  NV12  NV12  NV12
  NV12  NV12  X     NV12  NV12  NV12  NV12  NV12
  NV12  NV12  NV12  X     NV12  NV12  NV12  NV12
  NV12  NV12  NV12  NV12  X     NV12  NV12  NV12
  NV12  NV12  NV12  NV12  NV12  X     NV12  NV12
  NV12  NV12  NV12  NV12  NV12  NV12  X     NV12
  NV12  NV12  NV12  NV12  NV12  NV12  NV12  X
p2p: all
faults:
  - kind: gpu-busy
    gpus: [7]
