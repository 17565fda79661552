import pytest

from tests.package.installs import Install, build_wheel, repository


@pytest.fixture(scope="session")
def origin(tmp_path_factory):
    return repository(tmp_path_factory.mktemp("origin"))


@pytest.fixture(scope="session")
def from_wheel(origin, tmp_path_factory, user_cache):
    wheel = build_wheel(origin, tmp_path_factory.mktemp("dist"))
    return Install(tmp_path_factory.mktemp("wheel"), wheel, user_cache)


@pytest.fixture(scope="session")
def from_git(origin, tmp_path_factory, user_cache):
    return Install(tmp_path_factory.mktemp("git"), f"git+{origin.as_uri()}", user_cache)
