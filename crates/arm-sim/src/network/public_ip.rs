//! Public IP addresses.

use std::{
    collections::{BTreeSet, HashSet},
    net::{Ipv4Addr, Ipv6Addr},
};

use serde_json::{Value, json};

use super::{fill_defaults, reference};
use crate::{
    Sim, State,
    answer::{Outcome, require},
    json::{carry_over, children, items, lower_id, remove_field, set_default, text},
};

impl Sim {
    /// A public IP of another subscription takes this DNS label, so that any write which asks for the label is refused.
    pub fn take_dns_label(&self, label: &str) {
        self.state.lock().foreign_dns_labels.insert(label.to_lowercase());
    }
}

impl State {
    pub(super) fn accept_public_ip(&self, id: &str, old: &Value, new: &mut Value) -> Outcome<()> {
        set_default(new, "sku", json!({"name": "Basic"}));
        fill_defaults(id, new);
        let zones = |ip: &Value| items(&ip["zones"]).iter().map(Value::to_string).collect::<BTreeSet<_>>();
        require(old.is_null() || zones(old) == zones(new), "ResourceAvailabilityZonesCannotBeModified", id)?;
        self.check_reference(&new["properties"]["publicIPPrefix"], id)?;
        check_ip_tags(id, new)?;
        self.accept_dns_label(id, new)?;
        // A new public IP may ask for one particular address of its prefix.
        let chooses_address = old.is_null() && new["properties"]["publicIPPrefix"].is_object();
        if !chooses_address {
            carry_over(&old["properties"], &mut new["properties"], "ipAddress");
        }
        for field in ["ipConfiguration", "natGateway"] {
            carry_over(&old["properties"], &mut new["properties"], field);
        }
        Ok(())
    }

    fn accept_dns_label(&self, id: &str, new: &mut Value) -> Outcome<()> {
        let label_of = |ip: &Value| ip["properties"]["dnsSettings"]["domainNameLabel"].as_str().map(str::to_lowercase);
        let Some(label) = label_of(new) else { return Ok(()) };
        let is_valid = (3..=63).contains(&label.len())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
            && label.starts_with(|c: char| c.is_ascii_alphabetic())
            && !label.ends_with('-');
        require(is_valid, "InvalidDomainNameLabel", id)?;
        // One IPv4 and one IPv6 address may share a label.
        let version = &new["properties"]["publicIPAddressVersion"];
        let has_label = |other: &Value| {
            label_of(other).as_ref() == Some(&label)
                && other["properties"]["publicIPAddressVersion"] == *version
                && lower_id(other) != id.to_lowercase()
        };
        let is_taken =
            self.foreign_dns_labels.contains(&label) || self.store.of_type("publicIPAddresses").any(has_label);
        require(!is_taken, "DnsRecordInUse", id)?;
        let fqdn = format!("{label}.{}.cloudapp.azure.com", text(&new["location"]));
        new["properties"]["dnsSettings"]["fqdn"] = fqdn.into();
        Ok(())
    }

    /// Gives a static public IP its address, unless it has one.
    pub(crate) fn allocate_public_address(&mut self, id: &str) {
        let number = self.store.next_number() as u32;
        self.store.edit(id, |ip| {
            let properties = &mut ip["properties"];
            if properties["publicIPAllocationMethod"] == "Dynamic" {
                return;
            }
            let address = match text(&properties["publicIPAddressVersion"]) {
                "IPv6" => Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(number)).to_string(),
                _ => Ipv4Addr::from_bits((198 << 24 | 18 << 16) + number).to_string(),
            };
            set_default(properties, "ipAddress", address);
        });
    }

    /// Updates the `ipConfiguration` of the public IPs that a write of a load balancer or a NIC attaches or detaches.
    pub(super) fn move_public_ips(&mut self, id: &str, collection: &str, old: &Value, new: &Value) {
        let attachments = |document: &Value| -> HashSet<(String, String)> {
            let attachment = |user: &Value| {
                let user_id = format!("{id}/{collection}/{}", text(&user["name"]));
                (lower_id(&user["properties"]["publicIPAddress"]), user_id)
            };
            children(document, collection).iter().map(attachment).collect()
        };
        let before = attachments(old);
        let after = attachments(new);
        for (public_ip, _) in before.difference(&after).collect::<BTreeSet<_>>() {
            self.store.edit(public_ip, |ip| {
                remove_field(&mut ip["properties"], "ipConfiguration");
            });
        }
        for (public_ip, user) in after.difference(&before).collect::<BTreeSet<_>>() {
            self.store.edit(public_ip, |ip| ip["properties"]["ipConfiguration"] = reference(user.as_str()));
        }
    }
}

fn check_ip_tags(id: &str, public_ip: &Value) -> Outcome<()> {
    for ip_tag in children(public_ip, "ipTags") {
        let tag = text(&ip_tag["tag"]);
        match text(&ip_tag["ipTagType"]).to_lowercase().as_str() {
            "routingpreference" => require(tag.eq_ignore_ascii_case("Internet"), "InvalidIpTag", id)?,
            "firstpartyusage" | "networkdomain" => require(!tag.is_empty(), "InvalidIpTag", id)?,
            _ => require(false, "InvalidIpTagType", id)?,
        }
    }
    Ok(())
}
