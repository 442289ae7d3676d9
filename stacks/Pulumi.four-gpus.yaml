# Two Proxmox hosts with two RTX 3090s each.
config:
  zerolab:lab:
    proxmox:
      endpoint: https://pve.example.org:8006
      datastore: local-lvm
      bridge: vmbr0
    network: {cidr: 192.0.2.0/24, gateway: 192.0.2.1}
    nodes:
      cp-1: {role: control-plane, host: pve1, address: 192.0.2.10}
      gpu-1: {host: pve1, address: 192.0.2.11, gpus: {model: rtx-3090, pci: ["0000:01:00", "0000:02:00"]}}
      gpu-2: {host: pve2, address: 192.0.2.12, gpus: {model: rtx-3090, pci: ["0000:01:00", "0000:02:00"]}}
    runs:
      optimization-run:
        model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
        data: /shared/data/train.jsonl
        global_batch: 64
        sequence_length: 512
