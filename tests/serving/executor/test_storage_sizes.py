"""What the storage tier's flags change, and what they refuse."""

import pytest

from glm_jax.checkpoint.files import metadata_folder
from glm_jax.config import Config
from glm_jax.errors import SetupError
from serving.executor.sizing import Machine, SizeOptions, size
from tests.models import GLM52


def prefill_sizes(**options):
    config = Config.read(metadata_folder(GLM52), None)
    options = SizeOptions(context_length=1024, **options)
    return size("prefill", config, 1, 1, options, Machine(host_bytes=10**11))


def test_with_a_store_the_host_tier_holds_at_least_one_context():
    assert prefill_sizes(hicache_ratio=0).host_pages == 0
    assert prefill_sizes(hicache_ratio=0, hicache_storage_dir="cache").host_pages == 1024 // 64


@pytest.mark.parametrize(
    ("location", "gigabytes", "message"),
    [
        (None, 5, "needs --hicache_storage_dir"),
        ("cache", 0, "is too small"),
        ("", None, "must be a folder or gs://"),
        ("gs://", None, "must be a folder or gs://"),
        ("s3://bucket", None, "must be a folder or gs://"),
    ],
)
def test_a_bad_setting_names_its_cause(location, gigabytes, message):
    with pytest.raises(SetupError, match=message):
        prefill_sizes(hicache_storage_dir=location, hicache_storage_size=gigabytes)
