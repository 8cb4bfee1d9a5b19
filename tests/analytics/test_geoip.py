"""Countries, autonomous systems, trace ids and labels, from the writer to the pages."""

import pytest

from tests.support.events import attempt, rejection, snapshot
from tests.support.geoip import write_database, write_databases
from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import encode_lines
from throttlewatch.server.settings import load_settings

LOCATED = "SELECT ip, country, asn, as_name FROM {} ORDER BY seq"


def test_rejections_and_attempts_carry_what_the_files_know(store, tmp_path):
    store.geoip_files = write_databases(tmp_path)
    expected = [
        ("203.0.113.7", "NO", 64496, "Example <Hosting>"),
        ("2001:db8::1", "JP", 64497, "Example Mobile"),
        ("198.51.100.1", "BR", 0, ""),
        *((ip, "", 0, "") for ip in ("192.0.2.1", "", "unknown", "a\0b", "203.0.113.0/24")),
    ]
    events = [make(ip=ip) for make in (rejection, attempt) for ip, *_ in expected]
    assert EventWriter(store).write_lines(encode_lines([*events, snapshot()]), "live", "test").stored == 17
    assert [store.query(LOCATED.format(table)) for table in ("rejections", "attempts")] == [expected] * 2


def test_a_replaced_file_is_read_again_and_a_broken_one_changes_nothing(store, tmp_path, caplog):
    file = write_database(
        tmp_path / "flat.mmdb", {"203.0.113.0/24": {"country_code": "FR", "asn": "AS7", "as_name": "A"}}
    )
    store.geoip_files = [file]
    writer = EventWriter(store)

    def latest():
        for _ in range(2):  # A change is taken once two looks agree.
            writer.write_events([rejection(ip="203.0.113.7")], "live")
        return store.query(LOCATED.format("rejections"))[-1][1:]

    file.write_bytes(b"")
    assert latest() == ("FR", 7, "A")
    assert "stays in use" in caplog.text
    write_database(file, {"203.0.113.0/24": {"country": {"iso_code": "IT"}}})
    assert latest() == ("IT", 0, "")
    traits = {"autonomous_system_number": 64499, "autonomous_system_organization": "B", "user_type": "hosting"}
    write_database(file, {"203.0.113.0/24": {"country": {"iso_code": "SE"}, "traits": traits}})  # GeoIP2 Enterprise
    assert latest() == ("SE", 64499, "B")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"\x1f\x8b" * 99, "unpacked"), (b"", "unpacked"), ({"isp": "A"}, "neither countries")],
)
def test_a_file_that_cannot_be_used_is_named(store, tmp_path, content, cause):
    store.geoip_files = [file := tmp_path / "geo.mmdb"]
    if isinstance(content, dict):
        write_database(file, {"203.0.113.0/24": content})
    elif content is not None:
        file.write_bytes(content)
    with pytest.raises(ThrottlewatchError, match=f"geo.mmdb.*{cause}"):
        EventWriter(store)


@pytest.mark.parametrize(("written", "names"), [("a.mmdb", ["a.mmdb"]), ("[a.mmdb, b.mmdb]", ["a.mmdb", "b.mmdb"])])
def test_paths_are_relative_to_the_settings_file(tmp_path, monkeypatch, written, names):
    (tmp_path / "settings.yaml").write_text(f"geoip: {written}")
    with load_settings(tmp_path / "settings.yaml", tmp_path / "data").open_store() as store:
        assert store.geoip_files == [tmp_path / name for name in names]
    monkeypatch.setenv("THROTTLEWATCH_GEOIP", "/geo/c.mmdb")
    assert [str(path) for path in load_settings(tmp_path / "settings.yaml").geoip] == ["/geo/c.mmdb"]
