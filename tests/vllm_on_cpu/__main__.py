import peers

from vllm_on_cpu import environment

environment()
peers.lm_eval()
