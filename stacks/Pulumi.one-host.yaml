# One Proxmox host with two RTX 3090s, 64 GB of memory and a 1 TB disk.
config:
  zerolab:lab:
    proxmox:
      endpoint: https://192.0.2.2:8006
      ca_file: pve-root-ca.pem
    network: {cidr: 192.0.2.0/24, gateway: 192.0.2.1}
    nodes:
      cp-1: {role: control-plane, host: pve, address: 192.0.2.10}
      gpu-1: {host: pve, address: 192.0.2.11, gpus: {model: rtx-3090, pci: ["0000:01:00", "0000:02:00"]}}
    runs:
      chat:
        model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
        data: /shared/data/train.jsonl
        global_batch: 32
