"""The address rule is a pure function: nothing here opens a socket."""

from ipaddress import IPv4Address, IPv6Address

import pytest

from tokenmill.media.reading.addresses import is_public

NOT_PUBLIC = """
    0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1
    127.255.255.254 168.63.129.16 169.254.0.0 169.254.169.254 172.16.0.0 172.31.255.255 192.0.0.192
    192.0.2.1 192.88.99.1 192.168.0.0 192.168.255.255 198.18.0.0 198.19.255.255 198.51.100.1
    203.0.113.1 224.0.0.1 239.255.255.255 240.0.0.1 255.255.255.255
"""
PUBLIC = """
    1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0
    169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.167.255.255 192.169.0.0 198.20.0.0
    223.255.255.255
"""
NOT_PUBLIC_V6 = """
    :: ::1 ::127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b:1::1 100::1 2001::1 2001:2::1 2001:db8::1 3fff::1
    5f00::1 fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff02::1 ff0e::1
"""


@pytest.mark.parametrize("addresses, public", [(NOT_PUBLIC, False), (PUBLIC, True)], ids=[0, 1])
def test_an_ipv4_address_is_judged_alike_inside_ipv6(addresses, public):
    for address in addresses.split():
        six_to_four = IPv6Address(0x2002 << 112 | int(IPv4Address(address)) << 80 | 1)
        for form in (address, f"::ffff:{address}", f"64:ff9b::{address}", str(six_to_four)):
            assert is_public(form) == public, form


def test_only_global_unicast_is_public_in_ipv6():
    assert [address for address in NOT_PUBLIC_V6.split() if is_public(address)] == []
    assert all(map(is_public, ["2001:200::1", "2001:db9::1", "2600::1", "2c0f::1"]))
