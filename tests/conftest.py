import os
from contextlib import closing
from pathlib import Path

import pytest
from crash_injection import write_twin_bundle
from hypothesis import settings
from postgres import Postgres, find_postgres_binaries
from support import ORL, list_samples, share_caches, skip_unavailable

import faceroute
from faceroute.runtime.models import SFACE

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

MODELS = Path(os.environ.get("FACEROUTE_MODELS") or Path(__file__).parents[1] / ".test-models").resolve()


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Isolate the tests from the user's state and from the hub. xdist workers share the model and feature caches."""
    cache_root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        cache_root = cache_root.parent
    home_directory = share_caches(cache_root, tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACEROUTE_HOME", str(home_directory))
        patch.setenv("FACEROUTE_MODELS", str(MODELS))
        for name in ("API_KEY", "DATABASE_URL", "MASTER_KEY", "MASTER_KEY_FILE"):
            patch.delenv(f"FACEROUTE_{name}", raising=False)
        yield home_directory


@pytest.fixture
def fresh_home(tmp_path, monkeypatch, home):
    """A home directory with no database and no keys, which shares the session's model and feature caches."""
    home_directory = share_caches(home, tmp_path / "home")
    monkeypatch.setenv("FACEROUTE_HOME", str(home_directory))
    return home_directory


@pytest.fixture(scope="session")
def postgres_server():
    if not find_postgres_binaries():
        skip_unavailable("PostgreSQL is not installed")
    with closing(Postgres()) as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty database."""
    return postgres_server.create_database()


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, fresh_home):
    """The location of an empty database of each backend."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    return str(fresh_home / "gallery.sqlite")


@pytest.fixture(scope="session")
def models():
    if not (MODELS / SFACE.file_name).exists():
        skip_unavailable("YuNet and SFace are not in the models directory; `make test` fetches them")
    return MODELS


@pytest.fixture(scope="session")
def offline(home):
    return faceroute.load("offline")


@pytest.fixture(scope="session")
def default(home, models):
    return faceroute.load("default")


@pytest.fixture(scope="session", params=["default", "offline"])
def verifier(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def gallery(database):
    """An empty gallery on each database backend."""
    with faceroute.open_gallery(database, "offline") as gallery:
        yield gallery


@pytest.fixture
def local_gallery(fresh_home):
    """An empty SQLite gallery, for behaviour that does not depend on the database backend."""
    with faceroute.open_gallery(bundle="offline") as gallery:
        yield gallery


@pytest.fixture(scope="session")
def twin_bundle(offline, tmp_path_factory):
    """The directory of a copy of the offline bundle that has another fingerprint."""
    return write_twin_bundle(offline.bundle, tmp_path_factory.mktemp("bundles") / "twin")


@pytest.fixture
def create_dataset(tmp_path):
    """Return a function that copies `photos` photos of each ORL subject from `first` to `last` into a data set."""

    def copy_photos(first, last, photos=10):
        for sample in list_samples(first, last):
            if int(sample.path.stem) <= photos:
                target = tmp_path / "photos" / sample.path.relative_to(ORL)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(sample.path.read_bytes())
        return tmp_path / "photos"

    return copy_photos
