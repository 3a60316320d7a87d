//! The list of a Service's ports that ends the message of its `LoadBalancerServing` condition, and that a new process reads back:
//! `Ports: 192.0.2.7 80/TCP 53/UDP 2001:db8::7 80/TCP`. It is not in `status.loadBalancer`, which stays as upstream writes it.

use std::net::IpAddr;

use azure_ccm_arm::{KnownValues, network::TransportProtocol};
use azure_ccm_lb::AddressPort;

const HEADING: &str = ". Ports: ";

/// `ports` are in the order of their addresses.
pub(super) fn append(message: &str, ports: &[AddressPort]) -> String {
    if ports.is_empty() {
        return message.into();
    }
    let mut words = Vec::new();
    for of_address in ports.chunk_by(|a, b| a.address == b.address) {
        words.push(of_address[0].address.to_string());
        words.extend(of_address.iter().map(|port| format!("{}/{}", port.port, port.protocol.as_str().to_uppercase())));
    }
    format!("{message}{HEADING}{}", words.join(" "))
}

/// Words that cannot be read, such as the last of a message that was cut short, are left out.
pub(super) fn read(message: &str) -> Vec<AddressPort> {
    let Some((_, list)) = message.split_once(HEADING) else { return Vec::new() };
    let mut ports = Vec::new();
    let mut address = None;
    for word in list.split_whitespace() {
        match word.split_once('/') {
            Some((port, protocol)) => ports.extend(address_port(address, port, protocol)),
            None => address = word.parse().ok(),
        }
    }
    ports
}

fn address_port(address: Option<IpAddr>, port: &str, protocol: &str) -> Option<AddressPort> {
    let protocol = *TransportProtocol::ALL.iter().find(|known| known.as_str().eq_ignore_ascii_case(protocol))?;
    Some(AddressPort { address: address?, protocol, port: port.parse().ok()? })
}

#[cfg(test)]
mod tests {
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
    fn a_list_keeps_its_stored_form() {
        assert_eq!(append("Served", &stored_ports()), STORED);
        assert_eq!(read(STORED), stored_ports());
        assert_eq!(append("Served", &[]), "Served");
    }

    #[test]
    fn a_message_that_is_cut_short_gives_no_port_that_it_did_not_list() {
        for length in 0..STORED.len() {
            assert!(stored_ports().starts_with(&read(&STORED[..length])), "{}", &STORED[..length]);
        }
    }
}
