"""What a run optimises. The engine takes a method by the run's `method` key."""

from zerolab.training.contract.settings import MethodName
from zerolab.training.methods.base import Method
from zerolab.training.methods.dpo import Dpo
from zerolab.training.methods.kto import Kto
from zerolab.training.methods.orpo import Orpo
from zerolab.training.methods.sft import Sft

METHODS: dict[MethodName, type[Method]] = {"sft": Sft, "dpo": Dpo, "kto": Kto, "orpo": Orpo}
