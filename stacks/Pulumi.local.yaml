# Two stand-in machines on this computer, and a run that is small enough for their CPUs.
config:
  zerolab:lab:
    sandbox: {}
    runs:
      demo:
        model: distilbert/distilgpt2
        data: data/lab-notes.jsonl
        global_batch: 8
        micro_batch: 4
        sequence_length: 48
        steps: 12
        learning_rate: 0.0003
