use azure_ccm_routes::ipam::{Allocator, MaskSizes, OfferError};
use azure_ccm_routes::{Cidrs, CidrsError};

use crate::net;

fn allocator(cluster: &str, services: &str) -> Allocator {
    Allocator::new(&cluster.parse().unwrap(), &services.parse().unwrap())
}

fn join(allocator: &mut Allocator, name: &str, ipv4: i64) -> Result<String, OfferError> {
    allocator.observe(name, name, &[]);
    let offer = allocator.offer(name, name, MaskSizes { ipv4, ipv6: 64 })?;
    Ok(offer.ranges.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
}

#[test]
fn ranges_follow_the_order_of_the_flag_and_skip_what_is_taken() {
    let mut allocator = allocator("fd00::/48,10.244.0.0/16", "10.244.0.0/23");
    allocator.observe("old", "old", &[net("fd00::/64"), net("10.244.2.0/24")]);
    assert_eq!(join(&mut allocator, "a", 24).unwrap(), "fd00:0:0:1::/64,10.244.3.0/24");
}

#[test]
fn a_freed_range_is_reused_only_after_the_search_wraps() {
    let mut allocator = allocator("10.0.0.0/23", "");
    join(&mut allocator, "a", 24).unwrap();
    allocator.forget("a");
    assert_eq!(join(&mut allocator, "b", 24).unwrap(), "10.0.1.0/24");
    assert_eq!(join(&mut allocator, "c", 24).unwrap(), "10.0.0.0/24");
    assert_eq!(join(&mut allocator, "d", 24), Err(OfferError::Exhausted { pool: net("10.0.0.0/23"), mask: 24 }));
    let stats = allocator.stats()[0];
    assert_eq!((stats.allocations, stats.releases, stats.usage), (3, 1, 1.0));
}

#[test]
fn sizes_can_be_mixed() {
    let mut allocator = allocator("10.0.0.0/22", "");
    let given = [("a", 25), ("b", 23), ("c", 24), ("d", 25)].map(|(name, mask)| join(&mut allocator, name, mask));
    assert_eq!(given.map(Result::unwrap), ["10.0.0.0/25", "10.0.2.0/23", "10.0.1.0/24", "10.0.0.128/25"]);
}

#[test]
fn an_exhausted_family_costs_the_other_nothing() {
    let mut allocator = allocator("10.0.0.0/16,fd00::/64", "");
    join(&mut allocator, "a", 24).unwrap();
    assert!(join(&mut allocator, "b", 24).is_err());
    assert_eq!(allocator.stats()[0].usage, 1.0 / 256.0);
}

#[test]
fn an_offer_is_repeated_until_somebody_else_takes_it() {
    let mut allocator = allocator("10.0.0.0/16", "");
    assert_eq!(join(&mut allocator, "a", 24), join(&mut allocator, "a", 24));
    allocator.observe("by-hand", "by-hand", &[net("10.0.0.128/25")]);
    assert_eq!(join(&mut allocator, "a", 24).unwrap(), "10.0.1.0/24");
}

#[test]
fn the_end_of_the_address_space_does_not_overflow() {
    let mut allocator = allocator("255.255.255.0/24,ffff:ffff:ffff:ffff::/64", "");
    join(&mut allocator, "a", 24).unwrap();
    assert!(matches!(join(&mut allocator, "b", 24), Err(OfferError::Exhausted { .. })));
}

#[test]
fn masks_must_fit() {
    let cluster: Cidrs = "10.0.0.0/16,fd00::/48".parse().unwrap();
    assert_eq!(MaskSizes::default().check(&cluster), Ok(()));
    for (ipv4, ipv6) in [(15, 64), (33, 64), (-1, 64), (280, 64), (24, 47), (24, 65)] {
        assert!(MaskSizes { ipv4, ipv6 }.check(&cluster).is_err(), "{ipv4} {ipv6}");
    }
}

#[test]
fn tags_set_sizes_only_when_they_are_exact() {
    let tags = [("kubernetesNodeCIDRMaskIPV4", "25"), ("kubernetesNodeCIDRMaskIPV6", "big")];
    assert_eq!(MaskSizes::from_tags(tags), MaskSizes { ipv4: 25, ipv6: 64 });
    assert_eq!(MaskSizes::from_tags([("kubernetesnodecidrmaskipv4", "25")]), MaskSizes::default());
}

#[test]
fn lists_of_ranges_are_checked() {
    assert_eq!(" 10.244.1.7/16 ".parse::<Cidrs>().unwrap().ranges(), [net("10.244.0.0/16")]);
    assert_eq!("10.244.0.0".parse::<Cidrs>(), Err(CidrsError::Malformed("10.244.0.0".into())));
    assert!(matches!("10.0.0.0/8,192.168.0.0/16".parse::<Cidrs>(), Err(CidrsError::SameFamily(..))));
}
