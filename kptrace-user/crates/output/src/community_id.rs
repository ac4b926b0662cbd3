//! Community ID version 1 with seed 0, by which Zeek, Suricata and others name the same flow.

use std::net::IpAddr;

use base64::prelude::*;
use model::{
    net::{Address, Protocol},
    report::Report,
};
use sha1::{Digest, Sha1};
use wire::json::CommunityIds;

const SEED: [u8; 2] = [0, 0];

pub fn of(report: &Report) -> CommunityIds {
    let rewritten =
        || id(report.protocol, report.snat.unwrap_or(report.client), report.dnat.unwrap_or(report.destination));
    CommunityIds {
        community_id: id(report.protocol, report.client, report.destination),
        nat_community_id: report.snat.or(report.dnat).is_some().then(rewritten),
    }
}

/// The ends are put in order, so that both directions have one ID.
fn id(protocol: Protocol, one: Address, other: Address) -> String {
    let ends = [one.min(other), one.max(other)];
    let mut hash = Sha1::new_with_prefix(SEED);
    for end in ends {
        match end.ip {
            IpAddr::V4(ip) => hash.update(ip.octets()),
            IpAddr::V6(ip) => hash.update(ip.octets()),
        }
    }
    hash.update([protocol as u8, 0]);
    ends.iter().for_each(|end| hash.update(end.port.to_be_bytes()));
    let mut id = String::from("1:");
    BASE64_STANDARD.encode_string(hash.finalize(), &mut id);
    id
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use model::net::Protocol;

    /// The expected values are those of Corelight's Python package `communityid` 1.5.0.
    #[test]
    fn ids_are_those_of_the_reference_implementation() {
        for (one, other, expected) in [
            ("128.232.110.120:34855", "66.35.250.204:80", "1:LQU9qZlK+B5F3KDmev6m5PMibrg="),
            ("10.0.0.1:256", "10.0.0.1:255", "1:bYAhlXxOhn7zNgas/vXh8EAvzps="),
            ("9.0.0.2:65535", "10.0.0.1:1", "1:CFuynhHKWU3tyPaZbqdj/ZfZq70="),
            ("[fd00:50::100]:40000", "[fd00:50::11]:30465", "1:WQN81d0/uS6WNVK67AMG0PTt7Q4="),
        ] {
            let [one, other] = [one, other].map(|end| end.parse::<SocketAddr>().unwrap().into());
            assert_eq!([super::id(Protocol::Tcp, one, other), super::id(Protocol::Tcp, other, one)], [expected; 2]);
        }
    }
}
