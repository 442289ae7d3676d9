"""Every monkeypatch and private call into a library, each with its reason.

tests/training/patches/test_still_needed.py fails when a new pin lets one of them go.
"""
