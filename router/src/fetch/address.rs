//! Tells the addresses of the public internet from those that only this machine or its network can reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Networks and the lengths of their prefixes, from IANA's registry of special-purpose addresses.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    // Not in the registry: Azure's hosts serve their virtual machines here.
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];
/// By their first two segments. The first holds Teredo and the third is 6to4, which both lead to any IPv4 address.
const SPECIAL_V6: [([u16; 2], u32); 4] =
    [([0x2001, 0], 23), ([0x2001, 0xdb8], 32), ([0x2002, 0], 16), ([0x3fff, 0], 20)];
const GLOBAL_UNICAST: ([u16; 2], u32) = ([0x2000, 0], 3);

pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => is_public_v4(address),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    !SPECIAL_V4.iter().any(|&(network, length)| shares_prefix(address.to_bits(), u32::from_be_bytes(network), length))
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    // NAT64, by which a network with no IPv4 reaches the address in the last 32 bits.
    if let [0x64, 0xff9b, 0, 0, 0, 0, _, _] = address.segments() {
        return is_public_v4(Ipv4Addr::from_bits(address.to_bits() as u32));
    }
    let lies_in = |&([high, low], length): &([u16; 2], u32)| {
        shares_prefix((address.to_bits() >> 96) as u32, u32::from(high) << 16 | u32::from(low), length)
    };
    lies_in(&GLOBAL_UNICAST) && !SPECIAL_V6.iter().any(lies_in)
}

fn shares_prefix(one: u32, other: u32, length: u32) -> bool {
    (one ^ other).leading_zeros() >= length
}
