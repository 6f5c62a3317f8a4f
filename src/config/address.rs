//! Which addresses a granted name may lead to without the operator's listing them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// IPv4 blocks that are not the public internet.
const RESERVED_V4: [([u8; 4], u32); 14] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    // Multicast, and all above it.
    ([224, 0, 0, 0], 3),
];

pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => is_public_v4(address.to_bits()),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v4(bits: u32) -> bool {
    !RESERVED_V4.iter().any(|(block, length)| (bits ^ Ipv4Addr::from(*block).to_bits()) >> (32 - length) == 0)
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // NAT64 and 6to4 lead to the IPv4 address inside them.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => is_public_v4(address.to_bits() as u32),
        [0x2002, ..] => is_public_v4((address.to_bits() >> 80) as u32),
        // Teredo and other protocols' blocks, and those for documentation.
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::budget::tests::seeded;

    fn inner_v4() -> impl Strategy<Value = Ipv4Addr> {
        let start = prop_oneof![
            (prop::sample::select(vec![0, 10, 127, 224, 255]), any::<u8>()),
            (Just(172), 16..32u8),
            (Just(100), 64..128u8),
            Just((192, 168)),
            Just((169, 254)),
        ];
        (start, any::<(u8, u8)>()).prop_map(|((a, b), (c, d))| Ipv4Addr::new(a, b, c, d))
    }

    #[test]
    fn the_neighbours_of_reserved_blocks_are_public() {
        let public = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 169.253.255.255 \
                      169.255.0.0 172.15.255.255 172.32.0.0 192.167.255.255 192.169.0.0 223.255.255.255 2001:200::1";
        assert!(public.split_whitespace().all(|address| is_public(address.parse().unwrap())));
        assert!(!is_public(Ipv6Addr::LOCALHOST.into()) && !is_public(Ipv6Addr::UNSPECIFIED.into()));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_inner_address_is_not_public_in_any_spelling(address in inner_v4(), rest in any::<u64>()) {
            let bits = u128::from(address.to_bits());
            let nat64 = 0x64_ff9b << 96 | bits;
            let six_to_four = 0x2002 << 112 | bits << 80 | u128::from(rest);
            prop_assert!(!is_public(address.into()));
            for spelling in [address.to_ipv6_mapped(), address.to_ipv6_compatible(), nat64.into(), six_to_four.into()] {
                prop_assert!(!is_public(spelling.into()), "{spelling}");
            }
        }

        #[test]
        fn the_standard_library_finds_nothing_special_in_a_public_address(v4 in any::<[u8; 4]>(), v6 in any::<u128>(), first in 0xfb00..=0xffffu128) {
            let v4 = Ipv4Addr::from(v4);
            let special = v4.is_private() || v4.is_loopback() || v4.is_link_local() || v4.is_multicast() || v4.is_documentation();
            prop_assert!(!(special && is_public(v4.into())));
            prop_assert_eq!(is_public(v4.into()), is_public(v4.to_ipv6_mapped().into()));
            prop_assert!(!is_public(Ipv6Addr::from(first << 112 | v6 >> 16).into()));
        }
    }
}
