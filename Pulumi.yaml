name: zerolab
description: A lab for training language models
runtime:
  name: python
  options:
    virtualenv: .venv
stackConfigDir: stacks
