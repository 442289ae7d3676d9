import pytest

from zerolab.lab.cards import CARDS, card_name
from zerolab.lab.problems import BadValueError
from zerolab.lab.units import GIB


def test_a_card_has_a_little_less_memory_than_its_name_says():
    named = {name: int(name[:-2].rpartition("-")[2]) for name in CARDS if name.endswith("gb")}
    assert len(named) > 4
    assert all(0.93 < CARDS[name].memory_bytes / GIB / size < 1 for name, size in named.items())


def test_each_name_of_the_table_is_read_as_itself():
    assert [name for name in CARDS if card_name(name) != name] == []


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("GA102 [GeForce RTX 3090]", "rtx-3090"),
        ("01:00.0 VGA compatible controller [0300]: NVIDIA Corporation GA102 [GeForce RTX 3090 Ti] "
         "[10de:2203] (rev a1)", "rtx-3090-ti"),
        ("GA100 [A100 SXM4 80GB]", "a100-80gb"),
        ("GH100 [H100L 94GB]", "h100-nvl"),
        ("GH100 [H200 SXM 141GB]", "h200"),
        ("TU102 [GeForce RTX 2080 Ti Rev. A]", "rtx-2080-ti"),
        ("GA106 [GeForce RTX 3060 Lite Hash Rate]", "rtx-3060"),
        ("AD104GL [RTX 4000 SFF Ada Generation]", "rtx-4000-ada"),
        ("AD102GL [L40S]", "l40s"),
        ("RTX 3090 24GB", "rtx-3090"),
        ("ASUS TUF Gaming GeForce RTX 4070 Ti SUPER OC 16G GDDR6X", "rtx-4070-ti-super"),
        ("RTX 4060 Ti 16 GB", "rtx-4060-ti-16gb"),
        ("NVIDIA GeForce RTX 4060 Ti", "rtx-4060-ti"),
        ("RTX 3080 10GB", "rtx-3080"),
        ("NVIDIA-A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("nvidia-tesla-t4", "t4"),
        ("Quadro RTX 6000", "rtx-6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000"),
        ("3090ti", "rtx-3090-ti"),
        ("A6000", "rtx-a6000"),
        ("h100", "h100-80gb"),
    ],
)  # fmt: skip
def test_a_card_is_found_by_the_names_that_programs_and_shops_use(spelling, name):
    assert card_name(spelling) == name


@pytest.mark.parametrize(
    ("spelling", "words"),
    [
        ("RTX 4090 48GB", "not with 48 GB"),
        ("RTX 3060 8GB", "not with 8 GB"),
        ("A100", "several sizes"),
        ("NVIDIA GeForce RTX 5060 Ti", "several sizes"),
        ("TU102GL [Quadro RTX 6000/8000]", "either of two"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "not in zerolab's table"),
        ("RTX 5080 SUPER", "not in zerolab's table"),
        ("A10G", "not in zerolab's table"),
        ("GH200", "not in zerolab's table"),
    ],
)
def test_a_name_that_could_be_another_card_is_refused(spelling, words):
    with pytest.raises(BadValueError, match=words):
        card_name(spelling)
