# An HGX host with eight A100s, on a campus network. With PCIe cards, leave out nvswitches and p2p.
config:
  zerolab:lab:
    proxmox:
      endpoint: https://hgx.example.org:8006
      datastore: local-zfs
      shared_datastore: tank
      scratch_datastore: nvme
    network:
      cidr: 198.51.100.0/24
      gateway: 198.51.100.1
      vlan: 40
      dns: [198.51.100.53]
      ntp: [ntp.example.org]
      proxy: http://proxy.example.org:3128
      no_proxy: [.example.org]
    nvidia: {p2p: true}
    storage: {size: 8Ti}
    nodes:
      cp-1: {role: control-plane, host: hgx, address: 198.51.100.10}
      files: {role: storage, host: hgx, address: 198.51.100.11, cores: 4, memory: 16Gi}
      gpu-1:
        host: hgx
        address: 198.51.100.12
        cores: 96
        memory: 896Gi
        scratch: 3Ti
        gpus:
          model: a100-80gb
          pci: ["0000:07:00", "0000:0a:00", "0000:45:00", "0000:4b:00", "0000:84:00", "0000:8a:00", "0000:c0:00", "0000:c3:00"]
          nvswitches: ["0000:c7:00", "0000:c8:00", "0000:c9:00", "0000:ca:00", "0000:cb:00", "0000:cc:00"]
    runs:
      chat:
        model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
        data: /shared/data/train.jsonl
        global_batch: 256
        sequence_length: 2048
