"""MaxMind-format files for the documentation's address ranges."""

from mmdb_writer import MMDBWriter
from netaddr import IPSet


def write_database(path, records):
    writer = MMDBWriter(ip_version=6, ipv4_compatible=True)
    for network, record in records.items():
        writer.insert_network(IPSet([network]), record)
    writer.to_db_file(str(path))
    return path


def write_databases(directory):
    """One file of countries and one of autonomous systems, laid out as GeoLite2's are."""
    countries = {
        "203.0.113.0/24": {"country": {"iso_code": "NO"}, "registered_country": {"iso_code": "US"}},
        "198.51.100.0/24": {"registered_country": {"iso_code": "BR"}},
        "2001:db8::/32": {"country": {"iso_code": "JP"}},
    }
    systems = {
        "203.0.113.0/24": {"autonomous_system_number": 64496, "autonomous_system_organization": "Example <Hosting>"},
        "2001:db8::/32": {"autonomous_system_number": 64497, "autonomous_system_organization": "Example Mobile"},
    }
    return [write_database(directory / "country.mmdb", countries), write_database(directory / "asn.mmdb", systems)]
