import pytest

from tests.experiments.commands import run


@pytest.mark.soak
def test_after_a_restart_on_another_mesh_a_prompt_is_at_least_nine_tenths_cached(tmp_path):
    assert run("storage", tmp_path, "--quick")["cached_share"] >= 0.9
