//! Azure's documented limits, which are checked before a write.

/// Frontends of one load balancer.
pub const MAX_FRONTENDS: usize = 600;
/// Load-balancing, NAT and outbound rules that lead to one NIC.
pub const MAX_RULES_PER_NIC: usize = 300;
/// Members of one backend pool.
pub const MAX_POOL_MEMBERS: usize = 5_000;
/// Members times rules, on one frontend.
pub const MAX_BACKENDS_PER_FRONTEND: usize = 10_000;
/// Members times rules, on one load balancer.
pub const MAX_BACKENDS: usize = 500_000;
/// Private link services of one load balancer.
pub const MAX_PRIVATE_LINKS: usize = 8;
/// Subscriptions that may see, or are approved for, one private link service.
pub const MAX_PRIVATE_LINK_SUBSCRIPTIONS: usize = 100;
/// Rules of one NSG.
pub const MAX_NSG_RULES: usize = 1_000;
/// Source addresses of one NSG, and likewise its destination addresses.
pub const MAX_NSG_ADDRESSES: usize = 4_000;
/// Characters in the name of a network resource.
pub const MAX_NAME_LENGTH: usize = 80;
/// Tags of one resource.
pub const MAX_TAGS: usize = 50;
/// Characters in a tag's key.
pub const MAX_TAG_KEY_LENGTH: usize = 512;
/// Characters in a tag's value.
pub const MAX_TAG_VALUE_LENGTH: usize = 256;
