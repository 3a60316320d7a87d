//! The lists that end the message of a Service's `LoadBalancerServing` condition, and that a new process reads back:
//! `Addresses without rules: 10.0.0.4. Ports: 192.0.2.7 80/TCP 53/UDP 2001:db8::7 80/TCP`. They are not in `status.loadBalancer`,
//! which stays as upstream writes it.

use std::net::IpAddr;

use azure_ccm_arm::{KnownValues, network::TransportProtocol};
use azure_ccm_lb::{AddressPort, Reported};

const ADDRESSES_HEADING: &str = ". Addresses without rules: ";
const PORTS_HEADING: &str = ". Ports: ";
/// These come first and are few, so that a message is never cut in one of them: a part of an address can be another address.
const MAX_ADDRESSES: usize = 16;

pub(super) fn append(message: &str, reported: &Reported) -> String {
    let addresses = reported.addresses_without_rules.iter().take(MAX_ADDRESSES).map(ToString::to_string).collect();
    let mut ports = Vec::new();
    for of_address in reported.held_ports.chunk_by(|a, b| a.address == b.address) {
        ports.push(of_address[0].address.to_string());
        ports.extend(of_address.iter().map(|port| format!("{}/{}", port.port, port.protocol.as_str().to_uppercase())));
    }
    let mut message = message.to_owned();
    for (heading, words) in [(ADDRESSES_HEADING, addresses), (PORTS_HEADING, ports)] {
        if !words.is_empty() {
            message.push_str(heading);
            message.push_str(&words.join(" "));
        }
    }
    message
}

/// Words that cannot be read, such as the last of a message that was cut short, are left out.
pub(super) fn read(message: &str) -> Reported {
    let (message, ports) = message.split_once(PORTS_HEADING).unwrap_or((message, ""));
    let (_, addresses) = message.split_once(ADDRESSES_HEADING).unwrap_or_default();
    let mut reported = Reported::default();
    reported.addresses_without_rules = addresses.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let mut address = None;
    for word in ports.split_whitespace() {
        match word.split_once('/') {
            Some((port, protocol)) => reported.held_ports.extend(address_port(address, port, protocol)),
            None => address = word.parse().ok(),
        }
    }
    reported
}

fn address_port(address: Option<IpAddr>, port: &str, protocol: &str) -> Option<AddressPort> {
    let protocol = *TransportProtocol::ALL.iter().find(|known| known.as_str().eq_ignore_ascii_case(protocol))?;
    Some(AddressPort { address: address?, protocol, port: port.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    const STORED: &str = "Served. Ports: 10.0.0.9 0/ALL 192.0.2.7 443/TCP 53/UDP 2001:db8::7 443/TCP";

    fn stored_ports() -> Vec<AddressPort> {
        let ports = [
            ("10.0.0.9", TransportProtocol::All, 0),
            ("192.0.2.7", TransportProtocol::Tcp, 443),
            ("192.0.2.7", TransportProtocol::Udp, 53),
            ("2001:db8::7", TransportProtocol::Tcp, 443),
        ];
        ports.map(|(address, protocol, port)| AddressPort { address: address.parse().unwrap(), protocol, port }).into()
    }

    #[test]
    fn the_lists_keep_their_stored_form() {
        let addresses: Vec<IpAddr> = vec!["10.0.0.4".parse().unwrap(), "fd00::4".parse().unwrap()];
        let both = STORED.replace("Served", "Served. Addresses without rules: 10.0.0.4 fd00::4");
        let cases = [
            ("Served", Vec::new(), Vec::new()),
            (STORED, Vec::new(), stored_ports()),
            ("Served. Addresses without rules: 10.0.0.4 fd00::4", addresses.clone(), Vec::new()),
            (&both, addresses, stored_ports()),
        ];
        for (message, addresses, ports) in cases {
            let mut reported = Reported::default();
            reported.addresses_without_rules = addresses;
            reported.held_ports = ports;
            assert_eq!(append("Served", &reported), message);
            assert_eq!(read(message), reported);
        }
    }

    fn any_port() -> impl Strategy<Value = AddressPort> {
        let parts = (any::<IpAddr>(), proptest::sample::select(TransportProtocol::ALL), any::<u16>());
        parts.prop_map(|(address, protocol, port)| AddressPort { address, protocol, port })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_lists_read_back_and_a_cut_among_the_ports_invents_none(
            addresses in vec(any::<IpAddr>(), 0..=MAX_ADDRESSES),
            ports in vec(any_port(), 0..20),
            cut: Index,
        ) {
            let mut reported = Reported::default();
            reported.addresses_without_rules = addresses;
            let ports_start = append("Served", &reported).len();
            reported.held_ports = ports;
            let message = append("Served", &reported);
            prop_assert_eq!(&read(&message), &reported);

            let length = ports_start + cut.index(message.len() - ports_start + 1);
            prop_assert!(reported.held_ports.starts_with(&read(&message[..length]).held_ports));
        }
    }
}
