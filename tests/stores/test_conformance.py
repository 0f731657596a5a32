import pytest

from agentguard.stores import open_store
from agentguard.stores.conformance import StoreConformance
from tests.stores.servers import minio_url as minio_url
from tests.stores.servers import store_url as store_url


class TestEveryStore(StoreConformance):
    @pytest.fixture
    def store(self, store_url):
        return open_store(store_url)


class TestS3OnMinio(StoreConformance):
    @pytest.fixture
    def store(self, minio_url):
        return open_store(minio_url)
