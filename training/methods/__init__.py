"""What a run optimises. The engine takes a method by the run's `method` key."""

from zerolab.training.contract.settings import MethodName
from zerolab.training.methods.base import Method
from zerolab.training.methods.sft import Sft

METHODS: dict[MethodName, Method] = {"sft": Sft()}
