import pytest
import torch
from tiny_models import plain_model, tiny_config
from torch.multiprocessing.reductions import StorageWeakRef

from zerolab.training.patches.weight_views import releasing_views


@pytest.mark.parametrize("is_patched", [True, False])
def test_experts_that_are_released_do_not_stay_alive_in_the_graph(is_patched):
    """Releases and gathers as ZeRO-3 does. When the unpatched case fails, the patch can go."""
    model, ids = plain_model(tiny_config("mixtral")), torch.arange(20)[None]
    model(ids).logits.sum().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    for number, weight in enumerate(model.parameters() if is_patched else ()):
        weight.ds_id = number
    with releasing_views(model):
        total = model(ids).logits.sum()

    experts = [weight for name, weight in model.named_parameters() if ".experts." in name]
    gathered = [StorageWeakRef(weight.untyped_storage()) for weight in experts]
    for weight in experts:  # at another place in another buffer
        weight.data = torch.cat([torch.zeros(4), weight.data.flatten()])[4:].view_as(weight)
    assert [storage.expired() for storage in gathered] == [is_patched] * 8
    total.backward()
    torch.testing.assert_close({name: p.grad for name, p in model.named_parameters()}, expected)
