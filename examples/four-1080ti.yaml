# After a report on the PyTorch forum: each pair offers P2P, and it works only with GPU 0.
model: GeForce GTX 1080 Ti
memory_gib: 11
links: |
  X    PHB  PHB  PHB
  PHB  X    PHB  PHB
  PHB  PHB  X    PHB
  PHB  PHB  PHB  X
p2p: all
faults:
  - kind: p2p-hang
    pairs: [[1, 2], [1, 3], [2, 3]]
